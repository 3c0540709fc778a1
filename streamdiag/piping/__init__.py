"""`streamdiag pipe`: rows of text from any program become the draws of a run."""
