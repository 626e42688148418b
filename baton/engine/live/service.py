"""Serves `Weights`: stages weights and adapters, and takes a worker through an update."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import grpc
import torch

from baton.cluster.rpc import Context
from baton.cluster.state import Adapter, StateFolder
from baton.config.errors import StartupError
from baton.engine.assembly import Assembly
from baton.engine.live.copies import send_checkpoint
from baton.engine.live.follower import Follower
from baton.engine.live.trainers import Trainers
from baton.kernels.quantized import floats_of
from baton.models.adapters.base import Base
from baton.models.adapters.files import store_adapter
from baton.models.adapters.peft import fetch_adapter, read_adapter
from baton.models.checkpoint import Named
from baton.models.spec import ModelSpec
from baton.models.staging import stage_model, stage_tensors, tensors_in
from baton.protos import weights_pb2 as pb
from baton.protos.weights_pb2_grpc import WeightsServicer

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_VALUES = 1 << 22


def served_spec(built: Assembly, folder: StateFolder) -> ModelSpec:
    return built.weights.spec(folder.checkpoint(folder.read().digest))


def stage_adapter(path: str, built: Assembly, folder: StateFolder, is_listed: bool = False) -> str:
    if not (slots := built.slots):
        raise StartupError("a worker was started without --enable-lora")
    files = fetch_adapter(path, built.weights.settings)
    first, updated = built.weights.first, folder.checkpoint(folder.read().digest)
    # One of the flags' was judged by the first weights, which a worker that restarts never sees.
    base = (
        None if is_listed and updated else Base(first.with_weights(updated) if updated else first)
    )
    return store_adapter(read_adapter(files, slots.shapes, slots.room, base), folder.adapters)


def stage_listed(built: Assembly, folder: StateFolder) -> dict[str, Adapter]:
    staged = {}
    for name, path, pinned in built.weights.settings.listed_adapters():
        try:
            staged[name] = Adapter(stage_adapter(path, built, folder, True), path, pinned)
        except (StartupError, OSError) as error:
            raise StartupError(f"--lora-paths: {name} cannot be loaded: {error}") from None
    return staged


class WeightsService(WeightsServicer):
    def __init__(self, built: Assembly, follower: Follower, folder: StateFolder, name: str) -> None:
        self._built, self._follower, self._folder, self._name = built, follower, folder, name
        self._settings, self._trainers = built.weights.settings, Trainers(built.arena.device)

    async def StageWeights(self, asked: pb.StageWeightsRequest, context: Context) -> pb.Staged:
        return await in_thread(context, lambda: self._stage(asked))

    def _stage(self, asked: pb.StageWeightsRequest) -> pb.Staged:
        into, first = self._folder.checkpoints, self._built.weights.first
        if asked.HasField("model"):
            source = asked.model.path, asked.model.load_format or "auto"
            return pb.Staged(
                digest=stage_model(*source, first, self._settings, into), needs_trial=True
            )
        if asked.HasField("broadcast"):
            given = self._trainers.receive(asked.broadcast)
        else:
            given = tensors_in([self._folder.incoming / Path(asked.incoming).name])
        return pb.Staged(
            **stage_tensors(given, served_spec(self._built, self._folder), into)._asdict()
        )

    async def StageAdapter(self, asked: pb.StageAdapterRequest, context: Context) -> pb.Staged:
        path = asked.path or str(self._folder.incoming / Path(asked.incoming).name)
        digest = await in_thread(context, lambda: stage_adapter(path, self._built, self._folder))
        return pb.Staged(digest=digest)

    async def Switch(self, steps: AsyncIterator[pb.SwitchStep], context: Context) -> None:  # type: ignore[override]
        await context.send_initial_metadata(())
        async with self._follower.switching():
            async for step in steps:
                if step.HasField("prepare"):
                    async with refusing(context):
                        await self._follower.prepare(step.prepare)
                else:
                    await self._built.engine.gate.drain(step.abort)
                await context.write(pb.SwitchReply())

    async def Follow(self, asked: pb.FollowRequest, context: Context) -> pb.FollowResponse:
        await self._follower.follow(asked.abort)
        return pb.FollowResponse(failure=self._follower.failure)

    async def JoinGroup(self, asked: pb.JoinGroupRequest, context: Context) -> pb.GroupResponse:
        await in_thread(context, lambda: self._trainers.join(asked))
        return pb.GroupResponse()

    async def LeaveGroup(self, asked: pb.LeaveGroupRequest, context: Context) -> pb.GroupResponse:
        await in_thread(context, lambda: self._trainers.leave(asked.group))
        return pb.GroupResponse()

    async def ReadTensor(self, asked: pb.ReadTensorRequest, context: Context) -> pb.Values:
        return await in_thread(context, lambda: self._read(asked.name, asked.rows))

    def _read(self, name: str, rows: int) -> pb.Values:
        if (spec := served_spec(self._built, self._folder)).info.load_format == "dummy":
            raise StartupError("the weights are random, and have no names")
        if (found := Named(spec).get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        values = torch.atleast_1d(floats_of(found))[:rows]
        if values.numel() > MOST_VALUES:
            raise StartupError(f"that is more than {MOST_VALUES} values; lower truncate_size")
        return pb.Values(shape=values.shape, floats=values.float().numpy().astype("<f4").tobytes())

    async def Copy(self, asks: AsyncIterator[pb.CopyAsk], context: Context) -> None:  # type: ignore[override]
        spec = await in_thread(context, lambda: served_spec(self._built, self._folder))
        async with refusing(context):
            await send_checkpoint(spec, self._settings, self._name, context)


@contextlib.asynccontextmanager
async def refusing(context: Context) -> AsyncIterator[None]:
    """Files and trainers are the client's, and what they make a library raise harms no step."""
    try:
        yield
    except (
        StartupError,
        OSError,
        RuntimeError,
        ValueError,
        TypeError,
        IndexError,
        MemoryError,
    ) as error:
        log.debug("a call on the weights fails", exc_info=True)
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, (str(error) or repr(error))[:1000])


async def in_thread(context: Context, work: Callable[[], T]) -> T:
    async with refusing(context):
        return await asyncio.to_thread(work)
