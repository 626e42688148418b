"""Facts about this machine, and every call that only Linux has."""

import contextlib
import ctypes
import ipaddress
import mmap
import os
import signal
import socket
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import psutil

from baton.config.errors import StartupError

GB = 1e9
PR_SET_PDEATHSIG = 1

# The limit's file and the usage's, in versions 2 and 1 of cgroups.
MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)
CPU_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's cgroups and all above them, since a limit on any of them binds."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))


def cgroup_cores(root: Path) -> Iterator[int]:
    """Each CPU quota in whole cores. A pool of threads that outruns it is stopped mid-step."""
    for folder in cgroup_folders(root):
        files = (folder / name for name in CPU_FILES)
        words = " ".join(file.read_text() for file in files if file.exists()).split()
        if words and words[0] not in ("max", "-1"):
            yield int(words[0]) // int(words[1])


def cgroup_headrooms(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit. Cached files can be dropped, so they do not count."""
    for folder, (limit_file, usage_file) in product(cgroup_folders(root), MEMORY_FILES):
        limit = folder / limit_file
        if limit.exists() and limit.read_text().strip() != "max":
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            files = sum(int(stats.get(key, 0)) for key in ("active_file", "inactive_file"))
            yield int(limit.read_text()) - int((folder / usage_file).read_text()) + files


def usable_cores() -> int:
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    # A core's second hardware thread adds nothing to kernels that fill its vector units.
    threads = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) * (psutil.cpu_count(logical=False) or threads) // threads
    return max(1, min([allowed, *cgroup_cores(Path("/"))]))


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headrooms(Path("/"))])


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Far fewer faults when it is first written, and far fewer TLB misses after."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even if it is frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def process_space() -> str:
    """Equal for processes that see each other's pids; empty where that cannot be told."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {reason}; choose another {flag}"
        ) from None
