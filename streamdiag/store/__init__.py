"""The home folder and run folders."""
