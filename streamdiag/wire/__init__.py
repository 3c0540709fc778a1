"""What crosses a socket: messages, and the connection files that hold addresses and keys."""
