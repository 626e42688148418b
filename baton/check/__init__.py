"""`baton check`: what this machine offers, and whether the GPU back end is right and fast on it."""
