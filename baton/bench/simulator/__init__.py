"""A cluster with a clock and a cost model in place of models, bytes and sockets."""
