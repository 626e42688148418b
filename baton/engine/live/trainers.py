"""The groups in which trainers broadcast weights to this worker."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.config.errors import StartupError
from baton.config.host import is_loopback
from baton.kernels.device import Device
from baton.models.staging import Given
from baton.protos import weights_pb2 as pb
from baton.training import join_weights_update_group, leave_group


class Trainers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._groups: dict[str, tuple[Any, torch.device]] = {}
        # Groups with a broadcast that has not ended well, and those that can be trusted no more.
        self._unfinished, self._spoiled = set[object](), set[object]()

    def join(self, asked: pb.JoinGroupRequest) -> None:
        """A trainer that has started again may use its old name."""
        on_gpu = asked.backend == "nccl"
        if on_gpu and self._device.where.type != "cuda":
            raise StartupError("nccl needs a GPU; on a CPU, give the backend gloo")
        is_private = os.environ.get("NCCL_SOCKET_IFNAME") == "lo"
        if on_gpu and is_private and not is_loopback(asked.master_address):
            raise StartupError(
                "this worker's ranks keep NCCL on loopback; to reach a trainer at "
                f"{asked.master_address!a}, start it with NCCL_SOCKET_IFNAME naming an interface"
            )
        if asked.group in self._groups:
            self.leave(asked.group)
        self._device.enter()
        where = asked.master_address, asked.master_port, asked.rank, asked.world_size
        group = join_weights_update_group(*where, asked.group, asked.backend)
        self._groups[asked.group] = group, self._device.where if on_gpu else torch.device("cpu")

    def leave(self, name: str) -> None:
        leave_group(self._find(name)[0])
        del self._groups[name]

    def receive(self, asked: pb.Broadcast) -> Given:
        """All of them before any is judged, or the trainer would wait for ever to send the rest."""
        group, where = self._find(asked.group)
        if group in self._unfinished | self._spoiled:
            self._spoiled.add(group)
            raise StartupError(
                "an earlier broadcast was left unfinished, so tensors could be taken for others; "
                "call /init_weights_update_group again"
            )
        self._unfinished.add(group)
        self._device.enter()
        with self._device.aside():
            tensors = self._take(asked, group, where)
        self._unfinished.remove(group)
        return {name: tensor.detach for name, tensor in tensors.items()}

    def _take(self, asked: pb.Broadcast, group: Any, where: torch.device) -> dict[str, Tensor]:
        tensors = {}
        dtypes = [dtype_named(each.dtype) for each in asked.tensors]
        sizes = [torch.Size(each.shape) for each in asked.tensors]
        buckets = [range(len(sizes))] if asked.flattened else [[n] for n in range(len(sizes))]
        for bucket in buckets:
            lengths = [sizes[n].numel() * dtypes[n].itemsize for n in bucket]
            dtype = torch.uint8 if asked.flattened else dtypes[bucket[0]]
            flat = torch.empty(sum(lengths) // dtype.itemsize, dtype=dtype, device=where)
            dist.broadcast(flat, group=group, group_src=0)
            parts = flat.cpu().view(torch.uint8).split(lengths)
            for n, part in zip(bucket, parts, strict=True):
                own = part.clone() if asked.flattened else part
                tensors[asked.tensors[n].name] = own.view(dtypes[n]).view(sizes[n])
        return tensors

    def _find(self, name: str) -> tuple[Any, torch.device]:
        if name not in self._groups:
            raise StartupError(f"there is no group {name!r}; call /init_weights_update_group")
        return self._groups[name]


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise StartupError(f"{name!r} is no dtype of torch")
    return dtype
