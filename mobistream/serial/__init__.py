"""Links over serial lines. docs/serial.md specifies the line protocol."""
