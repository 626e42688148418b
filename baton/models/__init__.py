"""One decoder, the families that configure it, and the loading of checkpoints."""
