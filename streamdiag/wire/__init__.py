"""What crosses a socket or is written down: messages, events, rules and keys."""
