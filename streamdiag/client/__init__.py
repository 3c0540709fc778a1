"""Run and Chain for samplers, and the observer that views use."""
