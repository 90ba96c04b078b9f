"""The public name of the SQLite store."""

from nameserver.stores.sqlite import SqliteStore

__all__ = ["SqliteStore"]
