"""Links: TLS over TCP, listening, racing dials, and noticing moves. It knows nothing of streams."""
