"""Other programs' files, in and out. One incremental reader serves finished and growing files."""
