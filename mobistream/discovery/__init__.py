"""Finding peers by id: the nameserver's messages, and its client."""
