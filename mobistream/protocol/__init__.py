"""The protocol, without I/O. Start at `session.py`; the numbered rules are in docs/protocol.md."""
