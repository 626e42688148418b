"""The prefill service: it takes fills, computes their pages and pushes them."""
