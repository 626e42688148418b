"""NIXL over TCP between two network namespaces, while the link between them is cut."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from baton.bench.chaos.network import OVER_TCP, private_network
from tests.rig.servers import ROOT, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]


class Agent:
    def __init__(self, host, name):
        self.host = host
        self.process = subprocess.Popen(
            [*host.prefix, sys.executable, "-m", "tests.rig.nixl_peer", name],
            env=os.environ | OVER_TCP | {"UCX_LOG_LEVEL": "fatal", "NIXL_LOG_LEVEL": "ERROR"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )
        self.identity = self.hear()

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        return self.process.stdout.readline().strip()

    def ask(self, line):
        self.tell(line)
        return self.hear()

    def unacknowledged_bytes(self):
        with open(f"/proc/{self.process.pid}/net/tcp") as table:
            return sum(int(row.split()[4].split(":")[0], 16) for row in list(table)[1:])


@contextlib.contextmanager
def connected_pair():
    with private_network() as network, contextlib.ExitStack() as stack:
        sender, receiver = (Agent(network.add_host(), name) for name in "sr")
        for agent in sender, receiver:
            stack.enter_context(agent.process)
            stack.callback(agent.process.kill)
        assert sender.ask(f"write {receiver.identity} 0 7") == "done"
        sender.host.plug(False)
        sender.tell(f"write {receiver.identity} 1 8")
        wait_for(lambda: sender.unacknowledged_bytes() >= 4096)
        yield sender, receiver


def test_the_write_of_a_sender_that_lives_lands_after_the_partition():
    """So the next test's write would too."""
    with connected_pair() as (sender, receiver):
        assert receiver.ask("read") == "7 0 0 0"
        sender.host.plug(True)
        assert (sender.hear(), receiver.ask("read")) == ("done", "7 8 0 0")


def test_the_write_of_a_sender_that_died_in_a_partition_never_lands():
    """A dead process's kernel goes on sending what was in its sockets, unless told not to."""
    with connected_pair() as (sender, receiver):
        sender.process.kill()
        sender.process.wait()
        sender.host.plug(True)
        time.sleep(4)
        assert receiver.ask("read") == "7 0 0 0"


def test_a_pair_whose_connection_has_failed_connects_again():
    with connected_pair() as (sender, receiver):
        give_up_soon = "echo 1 >/proc/sys/net/ipv4/tcp_retries2"  # In that namespace alone.
        subprocess.run([*sender.host.prefix, "sh", "-c", give_up_soon], check=True)
        assert sender.hear() == "failed"
        sender.host.plug(True)
        assert sender.ask(f"write {receiver.identity} 2 9") == "done"
        assert receiver.ask("read") == "7 0 9 0"
