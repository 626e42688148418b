"""The tokenizer service: chat templates, text to ids and back, and stop strings."""
