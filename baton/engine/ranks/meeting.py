"""How ranks come together: the first on each machine starts the others, and all meet at a store."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import msgspec

from baton.cluster.parent import report
from baton.config.errors import StartupError
from baton.config.flags import to_environment
from baton.config.host import (
    GB,
    available_memory,
    die_with_parent,
    join_address,
    listen,
    nameless_file,
)
from baton.config.mesh import Mesh
from baton.config.parallel_flags import split_address
from baton.config.settings import Role, Settings
from baton.engine.ranks.collectives import c10d

# For a rank that another has started: its number, the store's port, and the shared memory's file.
PLACE_VARIABLE = "BATON_PLACE_IN_GROUP"
LOOPBACK = "127.0.0.1"
POLL_SECONDS, RETRY_SECONDS = 0.005, 0.25


def resolved(host: str, port: int) -> str:
    return str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])


def own_end(host: str, port: int) -> str:
    """This machine's address on the way there."""
    with socket.create_connection((host, port), timeout=5) as connection:
        return str(connection.getsockname()[0])


class Meeting:
    def __init__(self, role: Role, settings: Settings, mesh: Mesh) -> None:
        """`mesh` is the first rank's of this machine."""
        self._timeout, self._children = settings.dist_timeout, list[subprocess.Popen[bytes]]()
        # Says why the group cannot go on, once that is known.
        self.loss: Callable[[], str] = lambda: ""
        spans, listener = mesh.nodes > 1, None
        host, port = split_address(settings.dist_init_addr or "") if spans else (LOOPBACK, 0)
        if place := os.environ.pop(PLACE_VARIABLE, None):
            rank, port, self.shared_file = json.loads(place)
            mesh = mesh.at(rank)
        else:
            # Measured once, so that all ranks divide the same amount.
            settings = replace(settings, memory_gb=settings.memory_gb or available_memory() / GB)
            self.shared_file = nameless_file()
            if mesh.rank == 0:
                listener = listen(self._retried(host, port, resolved), port, "--dist-init-addr")
                port = listener.getsockname()[1]
            for rank in range(mesh.rank + 1, mesh.rank + mesh.per_node):
                self._start(role, settings, [rank, port, self.shared_file])
        self.settings, self.mesh = settings, mesh
        self._open_store(host, port, listener)

    def _start(self, role: Role, settings: Settings, place: list[int]) -> None:
        # In a session of its own, so that Ctrl-C reaches only this process.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", role],
            env=os.environ | to_environment(settings) | {PLACE_VARIABLE: json.dumps(place)},
            stdin=subprocess.DEVNULL,
            pass_fds=[self.shared_file],
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        self._children.append(child)

    def _open_store(self, host: str, port: int, listener: socket.socket | None) -> None:
        mesh, patience = self.mesh, timedelta(seconds=self._timeout)
        options: dict[str, Any] = {"timeout": patience, "wait_for_workers": False}
        own = listener.getsockname()[0] if listener else self._retried(host, port, own_end)
        # The address at which the other ranks reach this one.
        self.host: str = (mesh.nodes > 1 and self.settings.advertise_host) or own
        if listener and mesh.nodes > 1:
            report("progress", f"waiting for the other machines at {join_address(own, port)}")
        if listener:
            options |= {"is_master": True, "master_listen_fd": listener.detach()}
        with self._asking():
            self.store = c10d.TCPStore(host, port, **options)
            if self.store.add(f"rank {mesh.rank}", 1) > 1:
                raise StartupError(
                    f"rank {mesh.rank} has joined already: each machine needs its own --node-rank"
                )

    def _retried(self, host: str, port: int, attempt: Callable[[str, int], str]) -> str:
        """Machine 0 may start later than this one, and its name may come later than itself."""
        deadline, has_told = time.monotonic() + self._timeout, False
        while True:
            try:
                return attempt(host, port)
            except OSError as error:
                problem = f"--dist-init-addr {join_address(host, port)}: {error.strerror or error}"
                if time.monotonic() > deadline:
                    raise StartupError(problem) from None
                if not has_told:
                    report("progress", f"waiting for {problem}")
                has_told = True
                time.sleep(RETRY_SECONDS)

    def gather(self, name: str, value: object) -> list[Any]:
        """Each rank's value. A name serves once."""
        self.offer(name, value)
        return self.take(name, range(self.mesh.size))

    def offer(self, name: str, value: object) -> None:
        with self._asking():
            self.store.set(f"{name}/{self.mesh.rank}", msgspec.msgpack.encode(value))

    def take(self, name: str, ranks: Sequence[int], seconds: float | None = None) -> list[Any]:
        keys, deadline = (
            [f"{name}/{rank}" for rank in ranks],
            time.monotonic() + (seconds or self._timeout),
        )
        with self._asking():
            while not self.store.check(keys):
                loss = self.loss() or self._ended_child()
                if self.store.check(["failure"]):
                    raise StartupError(self.store.get("failure").decode())
                if loss:
                    raise StartupError(loss)
                if time.monotonic() > deadline:
                    limit = f"{seconds:g} s" if seconds else "--dist-timeout"
                    late = [
                        n for n, k in zip(ranks, keys, strict=True) if not self.store.check([k])
                    ]
                    raise StartupError(f"the ranks {late} have not come within {limit}")
                time.sleep(POLL_SECONDS)
            return [msgspec.msgpack.decode(self.store.get(key)) for key in keys]

    def fail(self, error: StartupError) -> None:
        """The first failure is the one that all report."""
        with contextlib.suppress(RuntimeError):
            self.store.compare_set("failure", "", f"rank {self.mesh.rank}: {error}")

    def close(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        os.close(self.shared_file)

    def _ended_child(self) -> str:
        for rank, child in enumerate(self._children, self.mesh.rank + 1):
            if (status := child.poll()) is not None:
                return f"rank {rank} has ended with status {status}"
        return ""

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except c10d.DistError:
            raise StartupError("rank 0 has gone, and its log says why") from None
