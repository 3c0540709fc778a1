"""`streamdiag demo`: a real sampler on a real model."""
