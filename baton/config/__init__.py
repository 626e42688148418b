"""Flags, logging and facts about the machine."""
