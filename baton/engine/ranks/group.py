"""A team of several processes. They start together, and when one is lost, all end."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import InvalidStateError, wait
from dataclasses import astuple
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from baton.cluster.trust import Trust
from baton.config.devices import check_gpus
from baton.config.errors import CannotGoOn, StartupError
from baton.config.mesh import Mesh
from baton.config.settings import Role, Settings
from baton.engine.loop import Engine
from baton.engine.part import Part, Start
from baton.engine.ranks.calls import Calls
from baton.engine.ranks.collectives import Circle, OverCircle, OverMemory, c10d, hand_on, take_over
from baton.engine.ranks.exchange import BUFFERS, Exchange
from baton.engine.ranks.loads import ExpertLoads, stage_report
from baton.engine.ranks.meeting import Meeting
from baton.engine.ranks.places import nodes_of_ranks, own_settings
from baton.engine.ranks.pools import OwnPool, SplitArena
from baton.engine.ranks.steps import Leading, RunStep, following
from baton.engine.routes import chosen_experts
from baton.engine.steps import Feed
from baton.engine.team import Team
from baton.kernels.backends import choose_ops
from baton.kernels.cpu.ops import NativeOps
from baton.kernels.device import HOST, Action
from baton.kernels.ops import Ops
from baton.models.resident import Resident
from baton.models.sharding.cuts import check_layout
from baton.models.sharding.placement import read_loads
from baton.models.sharding.shard import Shard
from baton.models.share import Share
from baton.models.spec import ModelSpec
from baton.models.workspace import Workspace
from baton.protos.member_pb2 import RankGroup
from baton.transfer.arena import Arena

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

LEAVE_SECONDS = 1.0
# The router tells a group's workers of a change together. If one has not heard, all start again.
CHANGE_SECONDS = 60.0
# They decide what ranks do together, beside what `Limits` has.
ALIKE = (
    *("enable_eplb", "eplb_rebalance_num_iterations", "ep_num_redundant_experts"),
    *("disable_custom_all_reduce", "speculative_algorithm", "most_drafts"),
)


class Group(Team):
    def __init__(self, role: Role, settings: Settings, mesh: Mesh) -> None:
        """`mesh` is that of this machine's first rank, which starts the others here."""
        # What these refuse is refused before any process starts.
        check_gpus(settings, role, mesh.per_node)
        nodes_of_ranks(settings, mesh.per_node)
        self._meeting = meeting = Meeting(role, settings, mesh)
        self.mesh = mesh = meeting.mesh
        self.settings = own_settings(meeting.settings, mesh)
        self.is_leaving = False
        self.on_leave: Callable[[bool], object] = lambda drains: None
        self.loads: ExpertLoads | None = None
        self._exchange: Exchange | None = None
        self._leading: Leading | None = None
        self._meetings = count()
        self._calls = calls = Calls(meeting.host, mesh.rank, Trust(settings))
        self.lost, calls.work["leave"] = calls.lost, self._leave
        meeting.loss = lambda: calls.lost.result() if calls.lost.done() else ""
        with self.starting():
            sizes = astuple(mesh.at(0))
            meeting.offer("sizes", sizes)
            if tuple(theirs := meeting.take("sizes", [0])[0]) != sizes:
                names = "--tp-size, --pp-size, --ep-size, --dp-size and --nnodes"
                raise StartupError(f"{names} are {sizes[:5]} here and {theirs[:5]} on machine 0")
            calls.connect(meeting.gather("address", calls.address))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self._meeting.fail(error)
            raise

    def begin(self, start: Start) -> Start:
        if self.mesh.leads:
            paths = start.checkpoint and str(start.checkpoint), str(start.adapters)
            self._meeting.offer("start", (*paths, start.digest))
            return start
        ((checkpoint, adapters, digest),) = self._meeting.take("start", [self.mesh.leader])
        return Start(checkpoint and Path(checkpoint), digest=digest, adapters=Path(adapters))

    def gather(self, name: str, value: T) -> list[T]:
        return self._meeting.gather(name, value)

    def share(self, settings: Settings, spec: ModelSpec, ops: Ops) -> Share:
        mesh, models = self.mesh, [each for each in (spec, spec.drafter) if each]
        if not all(each.family for each in models):
            raise StartupError(
                "--tp-size and --pp-size need a family with code of Baton's own; for more copies "
                "of a model on transformers' code, use --dp-size"
            )
        redundant, model = settings.ep_num_redundant_experts, spec.architecture
        check_layout([each.architecture for each in models], mesh, redundant)
        if mesh.ep > 1 and not chosen_experts(model) and mesh.dp == 1:
            raise StartupError("--ep-size: this model has no experts, so it would have to be 1")
        if mesh.ep > 1 and settings.cpu_offload_gb:
            raise StartupError("--cpu-offload-gb: with --ep-size, experts must stay on the device")
        loads = read_loads(settings.init_expert_location, model) if mesh.ep > 1 else {}
        self._spec = spec
        counts = sha256(b"".join(each.tobytes() for each in loads.values())).hexdigest()[:8]
        self.check_alike("content of --init-expert-location", counts)
        self.check_alike("flags for ranks", {name: getattr(settings, name) for name in ALIKE})
        self.check_alike("kind of device and kernels", ops.numerics)
        self._connect(settings, ops)
        lends = bool(spec.drafter and spec.drafter.architecture.fusion)
        experts = {"redundant": redundant, "moves": settings.enable_eplb, "loads": loads}
        return Shard(mesh, self._parts, self._dispatch, lends, **experts)  # type: ignore[arg-type]

    def _connect(self, settings: Settings, ops: Ops) -> None:
        """Every rank makes its circles in the same order, since each waits for its members."""
        mesh, where = self.mesh, ops.device.where
        if mesh.nodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        parts = range(mesh.rank - mesh.part, mesh.rank - mesh.part + mesh.parts)
        self._alike = self._circle("parts", parts, where)
        self._line = self._circle("line", range(mesh.column, mesh.size, mesh.tp), where)
        drafting = mesh.crew if settings.most_drafts else [mesh.rank]
        self._crew = self._circle("crew", drafting, where)
        self._deciding = self._circle("deciding", drafting, HOST.where)
        sharing = mesh.stage_ranks if mesh.ep > 1 else [mesh.rank]
        self._counts = self._circle("counts", sharing, HOST.where)
        self._stage = self._circle("stage", sharing, where)

        self._parts: Any = None
        is_one_host = mesh.per_node % mesh.parts == 0 and not settings.disable_custom_all_reduce
        if self._alike and is_one_host and isinstance(ops, NativeOps):
            regions = mesh.local_rank // mesh.parts, mesh.per_node // mesh.parts
            self._parts = OverMemory(self._meeting.shared_file, *regions, mesh.part, mesh.parts)
        elif self._alike:
            is_exact = settings.enable_deterministic_inference or not ops.device.queued
            self._parts = OverCircle(self._alike, is_exact)

    def _circle(self, name: str, ranks: Sequence[int], where: torch.device) -> Circle | None:
        if len(ranks) == 1:
            return None
        store, timeout = (
            c10d.PrefixStore(f"{name} {ranks[0]}", self._meeting.store),
            self.settings.dist_timeout,
        )
        return Circle(store, ranks, self.mesh.rank, where, self._meeting.host, timeout)

    def loaded(self, resident: Resident) -> None:
        mesh, settings, spec = self.mesh, self.settings, self._spec
        self._calls.work["loads"] = lambda: stage_report(self._exchange)
        if not (self._counts and self._stage and resident.experts):
            return
        widths = {False: spec.architecture.width, True: (spec.drafter or spec).architecture.width}
        every = settings.eplb_rebalance_num_iterations if settings.enable_eplb else None

        def ring(waking: int) -> None:
            for rank in mesh.stage_ranks:
                self._calls.start(rank, "wake", waking)

        ops, circles = choose_ops(settings, spec.dtype), (self._counts, self._stage)
        self._exchange = Exchange(mesh, ops, widths, resident.experts, circles, ring, every)
        self._calls.work["wake"] = self._exchange.wake
        self._in_background(self._exchange.run)

    def exchange_bytes(self, spec: ModelSpec, rows: int) -> int:
        mesh, model = self.mesh, spec.architecture
        chosen = max(chosen_experts(model).values(), default=0) * (mesh.ep > 1)
        copies = -(-rows // mesh.parts) * chosen * mesh.tp // mesh.ep
        return BUFFERS * copies * model.width * spec.dtype.itemsize

    def _dispatch(self, *given: Any) -> None:
        assert self._exchange
        self._exchange.dispatch(*given)

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._fail(error)

        threading.Thread(target=run, daemon=True).start()

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, CannotGoOn):
            log.error("rank %d has failed", self.mesh.rank, exc_info=error)
        with contextlib.suppress(InvalidStateError):
            self.lost.set_result(str(error))

    def serve(self, part: Part, run_step: RunStep) -> RunStep:
        """Returns once every rank takes calls, with the step that this one is to run."""
        self._in_background(OwnPool(part, self._calls, self.mesh.rank).run)
        if exchange := self._exchange:
            run_step = exchange.stepping()(run_step)
        self._calls.follow = partial(following, run_step=run_step, on_failure=self._fail)
        weights = sum(tensor.nbytes for tensor in part.weights.resident.tensors)
        own = os.getpid(), part.ops.device.name, weights, secrets.token_hex(4)
        self._ranks = self.gather("ready", own)
        return run_step

    def lead(self, engine: Engine, part: Part) -> Arena:
        mesh, calls = self.mesh, self._calls
        self._leading = Leading(calls, mesh.crew[1:], self.serve(part, engine.run_step))
        engine.announce, engine.run_step = self._leading.announce, self._leading.run
        if mesh.rank == 0 and mesh.ep > 1 and chosen_experts(model := part.spec.architecture):
            stages = range(0, mesh.size, mesh.tp)
            self.loads = ExpertLoads(len(model.layers), partial(calls.each, stages, "loads"))
        return SplitArena(part, self, calls, engine.scheduler.paging.groups)

    def description(self) -> RankGroup:
        mesh = self.mesh
        sizes: Any = {
            "tp_size": mesh.tp,
            "pp_size": mesh.pp,
            "ep_size": mesh.ep,
            "dp_size": mesh.dp,
        }
        way = self._parts.way if self._parts else ""
        group = RankGroup(
            id=self._ranks[0][-1], dp_rank=mesh.worker, nodes=mesh.nodes, reduction=way, **sizes
        )
        for place in map(mesh.at, mesh.crew):
            pid, device, weights, _ = self._ranks[place.rank]
            where = {"rank": place.rank, "node": place.node, "stage": place.stage}
            group.ranks.add(**where, pid=pid, device=device, weight_bytes=weights)
        return group

    def everywhere(self, name: str, work: Callable[P, T]) -> Callable[P, list[T]]:
        self._calls.work[name] = work
        return partial(self._calls.each, self.mesh.crew, name)

    def from_leader(self, name: str, work: Callable[[str], bytes]) -> Callable[[str], bytes]:
        self._calls.work[name] = work
        if self.mesh.at(leader := self.mesh.leader).node == self.mesh.node:
            return work
        return lambda key: self._calls.start(leader, name, key).result()

    @contextlib.contextmanager
    def changing_weights(self, change: str) -> Iterator[None]:
        self._meet(f"before {(number := next(self._meetings))} {change}", CHANGE_SECONDS)
        yield
        self._meet(f"after {number}")

    @contextlib.contextmanager
    def taking_weights(self) -> Iterator[None]:
        with self._exchange.in_use if self._exchange else contextlib.nullcontext():
            yield
            for layer in self._exchange.layers if self._exchange else ():
                layer.reset()

    def _meet(self, name: str, seconds: float | None = None) -> None:
        """The workers that share experts."""
        if self.mesh.dp > 1:
            self._meeting.offer(name, None)
            self._meeting.take(name, self.mesh.leaders, seconds)

    def relayed(self, forward: Action, feed: Feed, share: Share, space: Workspace) -> Action:
        if not (line := self._line) or (share.is_first and share.is_last):
            return forward

        def relayed() -> None:
            if feed.count and not share.is_first:
                take_over(line, space.handed_on, feed.count)
            forward()
            if feed.count and not share.is_last:
                hand_on(line, space.handed_on, feed.count)

        return relayed

    def tell(self, tokens: Tensor, to_all_stages: bool) -> bool:
        is_last = self.mesh.stage == self.mesh.pp - 1
        if circle := self._crew if to_all_stages else self._alike if is_last else None:
            circle.broadcast(tokens)
        return bool(circle)

    def decide(self, choices: np.ndarray) -> np.ndarray:
        if self._deciding and len(choices):
            self._deciding.broadcast(torch.from_numpy(choices))
        return choices

    def leave(self, drains: bool) -> None:
        """Has the group's other workers end too, perhaps after handing their requests over."""
        if not self.is_leaving:
            self.is_leaving = True
            others = (rank for rank in range(self.mesh.size) if rank != self.mesh.rank)
            wait([self._calls.start(rank, "leave", drains) for rank in others], LEAVE_SECONDS)

    def _leave(self, drains: bool) -> None:
        if not self.is_leaving:
            self.is_leaving = True
            self.on_leave(drains)

    async def ending(self) -> str:
        """Why the group cannot go on."""
        return await asyncio.wrap_future(self.lost)

    def await_workers(self) -> None:
        """A worker that has left still has experts that the others need."""
        with contextlib.suppress(StartupError):
            self._meet("left")

    def close(self) -> None:
        if self._leading:
            self._leading.close()
        self._meeting.close()
        self._calls.close()
