"""A service's line to the `baton serve` that started it, if one did."""

import json
import logging
import os
import socket
import threading
from functools import cache
from typing import Literal

log = logging.getLogger(__name__)

LINE_VARIABLE = "BATON_LAUNCHER_FD"

# A stage of loading, the end of loading, or the reason for giving up.
Event = Literal["progress", "ready", "error"]


@cache
def line_to_parent() -> socket.socket | None:
    descriptor = os.environ.pop(LINE_VARIABLE, None)
    return socket.socket(fileno=int(descriptor)) if descriptor else None


def exit_with_parent() -> None:
    def watch(line: socket.socket) -> None:
        try:
            line.recv(1)
        finally:
            os._exit(1)

    if line := line_to_parent():
        threading.Thread(target=watch, args=[line], daemon=True).start()


def report(event: Event, text: str) -> None:
    if line := line_to_parent():
        line.sendall(json.dumps([event, text]).encode() + b"\n")
    else:
        log.log(logging.ERROR if event == "error" else logging.INFO, "%s", text)
