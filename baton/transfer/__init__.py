"""Moves blocks of bytes between two workers' pools."""
