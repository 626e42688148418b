"""Several hosts on one Linux machine: network namespaces around a bridge."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from baton.config.errors import StartupError

CLONE_NEWNET = 0x40000000
# The namespaces have no route to anywhere else, so any addresses will do.
HUB_ADDRESS = "10.99.0.1"
# For NIXL on one of the hosts, whatever this machine's own settings are.
OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}


def ip(*words: str) -> None:
    try:
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", error)
        raise StartupError(f"--namespaces needs root, and iproute2's `ip`: {reason}") from None


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    hub: str
    port: str

    @property
    def prefix(self) -> list[str]:
        """Of a command that runs there."""
        return ["ip", "netns", "exec", self.namespace]

    def plug(self, connected: bool) -> None:
        """Unplugged, its packets vanish, and neither side is told."""
        ip(
            "-n",
            self.hub,
            "link",
            "set",
            self.port,
            *(["master", "hub"] if connected else ["nomaster"]),
        )


class Network:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._hosts = stack, 0
        self.hub = self._add_namespace("hub")
        ip("-n", self.hub, "link", "add", "hub", "up", "type", "bridge")
        ip("-n", self.hub, "address", "add", f"{HUB_ADDRESS}/24", "dev", "hub")

    def add_host(self) -> Host:
        self._hosts += 1
        name, port = self._add_namespace(str(self._hosts)), f"port{self._hosts}"
        host = Host(name, f"{HUB_ADDRESS[:-1]}{self._hosts + 1}", self.hub, port)
        ip("-n", self.hub, "link", "add", port, "up", "type", "veth", "peer", "eth0", "netns", name)
        ip("-n", name, "address", "add", f"{host.address}/24", "dev", "eth0")
        ip("-n", name, "link", "set", "eth0", "up")
        host.plug(True)
        return host

    def enter_hub(self) -> None:
        """For this thread, and the threads and processes that it starts from now on."""
        with open(f"/var/run/netns/{self.hub}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise StartupError(f"--namespaces: {os.strerror(ctypes.get_errno())}")

    def _add_namespace(self, label: str) -> str:
        name = f"baton-{os.getpid()}-{label}"
        ip("netns", "add", name)
        self._stack.callback(ip, "netns", "delete", name)
        ip("-n", name, "link", "set", "lo", "up")
        return name


@contextlib.contextmanager
def private_network() -> Iterator[Network]:
    with contextlib.ExitStack() as stack:
        yield Network(stack)
