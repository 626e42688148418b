"""`baton bench`: measures running servers, and the engine alone."""
