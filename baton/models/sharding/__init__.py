"""Divides a model among ranks, from outside: a block is built as if it were a smaller one."""
