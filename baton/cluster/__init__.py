"""How services find, reach and watch each other."""
