"""The live terminal monitor."""
