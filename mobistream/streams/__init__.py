"""What applications hold: transports, servers, streams, and bridges to sockets."""
