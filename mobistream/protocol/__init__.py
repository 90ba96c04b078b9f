"""The protocol, without I/O. The numbered rules are in docs/spec/protocol.md.

A `Session` (session.py) is one pipe of bytes between two instances, which outlives its links. A
`Mux` (mux.py) carries many streams through that pipe. A `Connection` (connection.py) joins the two,
and is all that the rest of the package drives. Start with those three files.
"""
