"""What people look at: status, progress, the terminal monitor and the report."""
