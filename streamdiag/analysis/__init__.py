"""The summary of finished draws, and their export."""
