"""The NEON kernels under qemu-user, as ops that the kernel tests can call like any others."""

import mmap
import struct
import subprocess

import torch

from baton.kernels.cpu.ops import NativeOps
from tests.rig.servers import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
ADDRESS, BYTES = 1 << 36, 1 << 28


class Emulator:
    def __init__(self, folder, options):
        source, program = ROOT / "tests/kernels/remote_kernels.cpp", folder / "kernels"
        subprocess.run([COMPILER, *options, "-static", source, "-o", program], check=True)
        with (folder / "memory").open("w+b") as file:
            file.truncate(BYTES)
            self.memory = torch.frombuffer(mmap.mmap(file.fileno(), BYTES), dtype=torch.uint8)
        command = EMULATOR, program, folder / "memory", str(ADDRESS), str(BYTES)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def call(self, name, *words):
        self.process.stdin.write(" ".join([f"baton_{name}", *map(str, words)]) + "\n")
        self.process.stdin.flush()
        return int(self.process.stdout.readline())


class EmulatedOps(NativeOps):
    """A replay copies its buffers to the emulator's memory, and back."""

    numerics = "native-neon"

    def __init__(self, emulator, threads):
        self._emulator, self._pool = emulator, emulator.call("new_pool")
        for _ in range(threads - 1):
            emulator.call("add_thread", self._pool)

    def capture(self, step, rows=0):
        call, self._copies, self._used = self._emulator.call, {}, 0
        program = self._program = call("new_program")
        step()
        copies = list(self._copies.values())

        def replay():
            for _, ours, theirs in copies:
                theirs.copy_(ours)
            call("replay", self._pool, program, 0, call("program_size", program))
            for _, ours, theirs in copies:
                ours.copy_(theirs)

        return replay

    def _add(self, op, *arguments):
        self._emulator.call(op, self._program, *self._words(arguments))

    def _words(self, value):
        match value:
            case tuple():
                return [word for field in value for word in self._words(field)]
            case torch.Tensor():
                return [self._address(value)]
            case float():
                return struct.unpack("q", struct.pack("d", value))
        return [int(value or 0)]

    def _address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._copies:
            ours = torch.empty(0, dtype=torch.uint8).set_(storage)
            theirs = self._emulator.memory[self._used : self._used + len(ours)]
            self._copies[storage.data_ptr()] = ADDRESS + self._used, ours, theirs
            self._used += -(-len(ours) // 64) * 64
        return self._copies[storage.data_ptr()][0] + tensor.data_ptr() - storage.data_ptr()
