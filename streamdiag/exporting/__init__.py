"""Draws written for other tools: NetCDF for ArviZ, CSV for posterior, mended Stan files."""
