"""The same files, read and written by NIXL's POSIX plug-in."""

import contextlib
import importlib
import os
import secrets
import threading
import time
from typing import BinaryIO

import numpy as np

from baton.storage import StorageConfig
from baton.storage.files import FileStorage


class NixlStorage(FileStorage):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config)
        api = importlib.import_module("nixl_cu12._api")
        options = api.nixl_agent_config(enable_prog_thread=False, backends=["POSIX"])
        self._agent = api.nixl_agent(f"storage-{secrets.token_hex(4)}", options)
        if "POSIX" not in self._agent.backends:
            raise ValueError("this build of NIXL has no POSIX plug-in")
        self._lock = threading.Lock()

    def read_file(self, file: BinaryIO, into: memoryview) -> None:
        if into:
            self._move("READ", file, into)

    def write_file(self, file: BinaryIO, record: memoryview) -> None:
        self._move("WRITE", file, record)
        if os.fstat(file.fileno()).st_size != len(record):
            raise OSError("NIXL wrote only a part of the file")

    def _move(self, operation: str, file: BinaryIO, buffer: memoryview) -> None:
        agent, size = self._agent, len(buffer)
        regions = {
            "DRAM": (np.frombuffer(buffer, np.uint8).ctypes.data, size, 0, ""),
            "FILE": (0, size, file.fileno(), ""),
        }
        with self._lock, contextlib.ExitStack() as stack:
            ends = []
            for kind, region in regions.items():
                registered = agent.register_memory([region], kind)
                stack.callback(agent.deregister_memory, registered)
                ends.append(registered.trim())
            handle = agent.initialize_xfer(operation, *ends, agent.name)
            stack.callback(handle.release)
            state = agent.transfer(handle)
            while state == "PROC" and (state := agent.check_xfer_state(handle)) == "PROC":
                time.sleep(1e-4)
        if state != "DONE":
            raise OSError(f"NIXL's {operation} ended as {state}")
