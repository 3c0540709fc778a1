"""The service: sockets, clock and workers."""
