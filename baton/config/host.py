"""Facts about this machine, and every call that only Linux has."""

import contextlib
import ctypes
import ipaddress
import math
import mmap
import os
import resource
import shutil
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import psutil

from baton.config.errors import StartupError

GB = 1e9
PR_SET_PDEATHSIG = 1
MAP_FIXED = 0x10
ROOT = Path("/")
SYSTEM = "sys/devices/system"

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


def read_cpu_list(path: Path) -> set[int]:
    """A list such as 0-3,8."""
    spans = (span.partition("-") for span in path.read_text().replace(",", " ").split())
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}


def processor_features() -> set[str]:
    listing = ROOT / "proc/cpuinfo"
    return set(listing.read_text().split()) if listing.exists() else set()


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set()


def count_cores(cpus: set[int]) -> int:
    """A core's second hardware thread adds nothing to kernels that fill its vector units."""
    files = {cpu: ROOT / SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
    return len({min(read_cpu_list(file)) if file.exists() else cpu for cpu, file in files.items()})


def numa_nodes(cpus: set[int]) -> dict[int, set[int]]:
    """Those of the CPUs that are on each node."""
    files = (ROOT / SYSTEM).glob("node/node*/cpulist")
    nodes = {int(file.parent.name[4:]): read_cpu_list(file) & cpus for file in files}
    return {node: nodes[node] for node in sorted(nodes) if nodes[node]} or {0: cpus}


def cpus_of_node(node: int) -> set[int]:
    nodes = numa_nodes(allowed_cpus())
    if node not in nodes:
        usable = ", ".join(map(str, nodes))
        raise StartupError(f"--numa-node {node}: this process may use only {usable}")
    return nodes[node]


def usable_cores(node: int | None = None) -> int:
    cpus = allowed_cpus() if node is None else cpus_of_node(node)
    cores = count_cores(cpus) or psutil.cpu_count(logical=False) or 1
    return max(1, min([cores, *cgroup_cores(ROOT)]))


def spread_over_nodes(threads: int, cpus: set[int]) -> list[set[int]]:
    """The CPUs for each thread. Nodes get threads by their cores, and neighbours share a node."""
    nodes = numa_nodes(cpus).values()
    places = [node for node in nodes for _ in range(count_cores(node) or 1)]
    return [places[thread * len(places) // threads] for thread in range(threads)]


def confine(cpus: set[int]) -> None:
    """For this thread and those that it starts. Memory comes from the node that first uses it."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cpus)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headrooms(ROOT)])


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Far fewer faults when it is first written, and far fewer TLB misses after."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)


def forget_cached(descriptor: int) -> None:
    """Drops a file's saved pages from memory."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def make_durable(*paths: Path) -> None:
    """Files or folders, against a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def map_over(address: int, size: int, descriptor: int | None) -> None:
    """Puts a file in a mapping's place, read-only; or, with none, zeros that can be written."""
    how = mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor
    if descriptor is None:
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | MAP_FIXED, -1
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    if call(ctypes.c_void_p(address), ctypes.c_size_t(size), *how, ctypes.c_long(0)) != address:
        raise OSError(ctypes.get_errno(), "cannot map the weights")


def give_back(address: int, size: int) -> None:
    """The whole pages in this range of memory. Their content is lost, and they stay usable."""
    start = address + -address % mmap.PAGESIZE
    if (length := (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        place = ctypes.c_void_p(start), ctypes.c_size_t(length)
        ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and they add up among those that stay."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def nameless_file() -> int:
    """A descriptor, for memory that children will share. No limit on /dev/shm binds it."""
    if sys.platform == "linux":
        return os.memfd_create("baton")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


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


def has_ended(pid: int) -> bool:
    """Its parent may be slow to reap it. A process is a zombie before its last thread has gone."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def has_nvidia_gpu() -> bool:
    """The second is how WSL shows one."""
    return any((ROOT / path).exists() for path in ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so"))


def rdma_devices() -> list[str]:
    return sorted(device.name for device in ROOT.glob("sys/class/infiniband/*"))


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_many_sockets() -> None:
    """The usual limit of 1,024 open files is reached by a thousand streams."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def drop_silent_peers(listener: socket.socket, seconds: float) -> None:
    """Its connections are closed once their peers have taken none of our bytes for that long."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(seconds * 1000))


def discard_unsent_on_close() -> None:
    """For every socket that is now open. Else the kernel sends on, even after our death."""
    if sys.platform == "linux":
        libc, at_once = ctypes.CDLL(None), struct.pack("ii", 1, 0)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_LINGER, at_once, len(at_once))


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {reason}; choose another {flag}"
        ) from None
