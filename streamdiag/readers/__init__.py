"""Other programs' files, as draws. One incremental reader serves finished and growing files."""
