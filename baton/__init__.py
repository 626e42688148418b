"""Baton: a language-model server split into router, tokenizer, prefill and decode services."""

__version__ = "0.1.0"
