"""The router's connections to the other services."""
