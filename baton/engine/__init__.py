"""The one engine that both kinds of worker run."""
