"""KV pages: their names, their place in the pool, and their reuse. No tensors here."""
