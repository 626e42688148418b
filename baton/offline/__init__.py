"""Baton within a program: the router is a thread of it, and the other services its children."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC reads it as it is imported.
# Its fork handlers abort many a fork that the program makes while requests run.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from baton.offline.batches import BatchError
from baton.offline.engine import Engine

__all__ = ["BatchError", "Engine"]
