"""The store that replicas share, over Redis or Valkey. See docs/spec/storage.md.

Its modules need the `redis` extra, so this file imports none of them.
"""

SCHEMES = "redis", "rediss", "redis+sentinel", "rediss+sentinel"
