"""Links over serial lines. docs/spec/serial-protocol.md specifies the line protocol."""
