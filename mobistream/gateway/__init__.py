"""One local port that is a SOCKS5 and HTTP proxy for names under `.fleet`, and lists them."""
