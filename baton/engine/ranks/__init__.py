"""A worker as a group of processes, each with a share of the model."""
