"""Streams as real sockets, for `forward`, `expose` and `open_socket`."""
