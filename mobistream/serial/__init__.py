"""Serial lines as carriers of links."""
