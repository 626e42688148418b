"""One log format for all services."""

import logging
import os


def configure_logs(name: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    logging.getLogger("baton").setLevel(level.upper())
    # These libraries read their levels when they are imported.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
