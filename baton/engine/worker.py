"""An engine as a member of the cluster: it serves fills, asks for them, and reports its load."""

import os
from dataclasses import asdict
from itertools import chain

import grpc

from baton.cluster.member import Member
from baton.cluster.parent import report
from baton.cluster.rpc import Context
from baton.config.host import process_space
from baton.config.settings import Role, Settings
from baton.engine.assembly import assemble
from baton.engine.fills.end import FillEnd
from baton.engine.fills.receiver import FillReceiver
from baton.engine.fills.sender import FillSender
from baton.engine.metrics import WorkerMetrics
from baton.protos import member_pb2 as pb
from baton.protos.prefill_pb2 import Peer
from baton.protos.prefill_pb2_grpc import add_FillServicer_to_server
from baton.transfer.transport import Transport

# A router's aborts travel on another stream, and may arrive just after its flush.
FLUSH_GRACE_SECONDS = 1.0


class Worker(Member):
    def __init__(self, role: Role, settings: Settings) -> None:
        super().__init__(role, settings)
        built = assemble(settings, lambda stage: report("progress", stage))
        self.engine = built.engine
        self._series = WorkerMetrics(self.metrics, self.engine.scheduler, built.turns)

        name = self.description.id
        info = pb.WorkerInfo(**asdict(built.info))
        transport = Transport(settings, name, built.arena)
        identity = Peer(
            id=name,
            address=self.address,
            page_format=info.page_format,
            nixl=transport.nixl.pool if transport.nixl else None,
            process_space=process_space(),
            pid=os.getpid(),
            gpu=built.arena.gpu,
        )
        self.fills = FillEnd(self.engine, transport, identity, self._series, settings.fill_timeout)
        self.engine.fetch = FillReceiver(self.fills).fetch
        self.server.add("Fill", add_FillServicer_to_server, FillSender(self.fills))

        self.description.worker.CopyFrom(info)
        self.description.worker.kv_transport = transport.way_to(identity)
        if self.registration:
            cache = self.engine.scheduler.paging.cache
            cache.on_change = self.registration.page_changed
            self.registration.all_pages = cache.cached.keys

    def status(self) -> pb.Status:
        scheduler = self.engine.scheduler
        jobs = chain(scheduler.running.values(), scheduler.waiting)
        return pb.Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            backlog_tokens=sum(len(job.tokens) - job.computed for job in jobs),
            throughput=self._series.throughput(),
        )

    async def work_arrives(self) -> None:
        await self.engine.turn()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        if not await self.engine.flush_cache(max(request.timeout_seconds, FLUSH_GRACE_SECONDS)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "requests are running")
        return pb.FlushCacheResponse()
