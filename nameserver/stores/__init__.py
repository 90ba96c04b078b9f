"""The implementations of `nameserver.store.Store`."""
