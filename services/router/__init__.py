"""The router: the public doors, and the life of a request. It imports no torch."""
