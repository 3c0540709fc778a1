"""Feed growing files to the monitor, and stop their samplers at the verdict."""
