"""Run folders: append, recover, read."""
