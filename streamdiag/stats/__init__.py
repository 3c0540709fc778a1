"""Maths on arrays: no names and no I/O. An undefined figure is NaN."""
