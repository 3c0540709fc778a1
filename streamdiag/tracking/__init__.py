"""Draws in; figures, events and a verdict out. No sockets, files or clock."""
