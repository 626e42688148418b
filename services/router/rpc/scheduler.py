"""SGLang's scheduler contract, which its router speaks to a worker."""

import contextlib
from collections.abc import AsyncIterator, Awaitable
from hashlib import sha256
from typing import Any, NoReturn

import grpc
from google.protobuf.json_format import MessageToDict

from baton.cluster.rpc import Context
from baton.protos.sglang import control_pb2 as control
from baton.protos.sglang import scheduler_pb2 as pb
from baton.protos.sglang.scheduler_pb2_grpc import SglangSchedulerServicer
from baton.services.router.access import Level
from baton.services.router.errors import RequestError, convert, unavailable
from baton.services.router.fleet.tokenizer import least_busy
from baton.services.router.live import adapters
from baton.services.router.loads import measure
from baton.services.router.profile import Profile
from baton.services.router.router import Router
from baton.services.router.rpc import scheduler_info
from baton.services.router.rpc.door import Door
from baton.services.router.rpc.scheduler_generate import NAMES, Writer, read_request
from baton.services.router.rpc.vectors import embed_one

# Each is that of the like route over HTTP.
LEVELS = {
    "HealthCheck": Level.OPEN,
    "Generate": Level.NORMAL,
    "Embed": Level.NORMAL,
    "GetModelInfo": Level.NORMAL,
    "GetServerInfo": Level.NORMAL,
    "GetLoads": Level.NORMAL,
    "GetTokenizer": Level.NORMAL,
    "ListLoadedLoRAAdapters": Level.NORMAL,
    "Abort": Level.ADMIN,
    "FlushCache": Level.ADMIN,
    "SubscribeKvEvents": Level.ADMIN,
    "StartProfile": Level.ADMIN_ONLY,
    "StopProfile": Level.ADMIN_ONLY,
    "LoadLoRAAdapter": Level.ADMIN_ONLY,
    "UnloadLoRAAdapter": Level.ADMIN_ONLY,
}
# Clients take messages of up to 4 MiB unless they are told otherwise.
CHUNK_BYTES = 256 << 10
NO_EVENTS = (
    "the router does not know the tokens of cached pages; "
    "each worker publishes its events over ZeroMQ with --kv-events-config"
)


class SchedulerService(SglangSchedulerServicer):
    def __init__(self, router: Router) -> None:
        self._router, self._door = router, Door(router, NAMES)

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            self._door.attending(context),
            blaming_the_client(context),
            self._router.call([read_request(message, self._name_of(message.lora_id))]) as call,
        ):
            writer = Writer(message, call.generations)
            async for chunk in call.chunks():
                for reply in writer.replies(chunk):
                    await self._door.write(context, reply)

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._door.attending(context), blaming_the_client(context):
            return await embed_one(self._router, message)

    async def Abort(self, message: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        # Not by prefix: a gateway sends this by itself, whenever one of its clients leaves.
        generations = list(self._router.dispatcher.running.get(message.request_id, ()))
        for generation in generations:
            generation.abort("aborted on request")
        found = self._router.pooling.abort(message.request_id.__eq__) or bool(generations)
        outcome = "aborted" if found else "no request with this id is running"
        return pb.AbortResponse(success=found, message=outcome)

    async def HealthCheck(
        self, message: pb.HealthCheckRequest, context: Context
    ) -> pb.HealthCheckResponse:
        if await self._router.healthy():
            return pb.HealthCheckResponse(healthy=True, message="a token was generated")
        phase = self._router.phase
        why = "no token was generated" if phase == "serving" else f"the server is {phase}"
        return pb.HealthCheckResponse(healthy=False, message=why)

    async def GetModelInfo(
        self, message: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with self._door.attending(context):
            return scheduler_info.model_info(self._router)

    async def GetServerInfo(
        self, message: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        async with self._door.attending(context):
            return scheduler_info.server_info(self._router)

    async def GetLoads(self, message: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        async with self._door.attending(context):
            rank = message.dp_rank if message.HasField("dp_rank") else None
            return scheduler_info.loads(measure(self._router, rank, message.include))

    async def GetTokenizer(self, message: control.GetTokenizerRequest, context: Context) -> None:  # type: ignore[override]
        if self._router.settings.skip_tokenizer_init:
            problem = "a server with --skip-tokenizer-init has no tokenizer"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        async with self._door.attending(context):
            data = await self._tokenizer_files()
            for start in range(0, len(data), CHUNK_BYTES):
                end = start + CHUNK_BYTES
                digest = sha256(data).hexdigest() if end >= len(data) else ""
                chunk = control.GetTokenizerChunk(data=data[start:end], sha256=digest)
                await self._door.write(context, chunk)

    async def _tokenizer_files(self) -> bytes:
        async with self._router.dispatcher.chore():
            link = least_busy(await self._router.roster.tokenizer_post.wait())
            try:
                return await link.files()
            except ConnectionError as error:
                raise unavailable(f"{link.id} was lost: {error}") from None

    async def FlushCache(
        self, message: control.FlushCacheRequest, context: Context
    ) -> control.FlushCacheResponse:
        async with self._door.refusing(context):
            if not 0 <= message.timeout_s <= 86400:
                raise RequestError("timeout_s", "must be from 0 to 86400 seconds")
        try:
            await self._router.flush_cache(message.timeout_s)
        except RequestError as error:
            return control.FlushCacheResponse(message=str(error))
        return control.FlushCacheResponse(success=True, message="Cache flushed.")

    async def StartProfile(
        self, message: control.StartProfileRequest, context: Context
    ) -> control.ProfileResponse:
        async with self._door.refusing(context):
            asked = convert(MessageToDict(message, preserving_proto_field_name=True), Profile)
        try:
            await self._router.start_profile(asked)
        except RequestError as error:
            return control.ProfileResponse(message=str(error))
        return control.ProfileResponse(success=True, message="Start profiling.")

    async def StopProfile(
        self, message: control.StopProfileRequest, context: Context
    ) -> control.ProfileResponse:
        try:
            paths = await self._router.stop_profile()
        except RequestError as error:
            return control.ProfileResponse(message=str(error))
        lines = [path or "(a worker failed; see its log)" for path in paths]
        return control.ProfileResponse(success=all(paths), message="\n".join(lines))

    async def ListLoadedLoRAAdapters(
        self, message: pb.ListLoadedLoRAAdaptersRequest, context: Context
    ) -> pb.ListLoadedLoRAAdaptersResponse:
        reply = pb.ListLoadedLoRAAdaptersResponse()
        for name, each in self._router.roster.served.adapters.items():
            own = {"lora_id": each.id or name, "lora_path": each.path, "pinned": each.pinned}
            reply.loaded_adapters.add(lora_name=name, **own)
        return reply

    async def LoadLoRAAdapter(
        self, message: pb.LoadLoRAAdapterRequest, context: Context
    ) -> pb.LoadLoRAAdapterResponse:
        async def load() -> None:
            asked = convert(MessageToDict(message, preserving_proto_field_name=True), adapters.Load)
            await adapters.load(self._router, asked, message.lora_id)

        return pb.LoadLoRAAdapterResponse(**await self._on_adapters(load()))

    async def UnloadLoRAAdapter(
        self, message: pb.UnloadLoRAAdapterRequest, context: Context
    ) -> pb.UnloadLoRAAdapterResponse:
        asked = adapters.Unload(message.lora_name or self._name_of(message.lora_id))
        outcome = await self._on_adapters(adapters.unload(self._router, asked))
        return pb.UnloadLoRAAdapterResponse(**outcome)

    async def _on_adapters(self, change: Awaitable[None]) -> dict[str, Any]:
        failure = ""
        try:
            await change
        except RequestError as error:
            failure = str(error)
        ids = [each.id or name for name, each in self._router.roster.served.adapters.items()]
        return {"success": not failure, "message": failure, "loaded_lora_ids": ids}

    def _name_of(self, lora_id: str) -> str:
        """An adapter that was given no id has its name for one."""
        loaded = self._router.roster.served.adapters.items() if lora_id else ()
        return next((name for name, each in loaded if each.id == lora_id), lora_id)

    async def SubscribeKvEvents(self, message: object, context: Context) -> NoReturn:  # type: ignore[override]
        await decline(context, NO_EVENTS)


@contextlib.asynccontextmanager
async def blaming_the_client(context: Context) -> AsyncIterator[None]:
    """Opens the stream before a bad request is refused.

    sglang-router holds any error before that against the worker. It tries the request again, which
    suits a full queue, and after a few such errors it sends the worker nothing more.
    """
    try:
        yield
    except RequestError as error:
        if error.status < 500:
            await context.send_initial_metadata(())
        raise


async def decline(context: Context, reason: str) -> NoReturn:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, reason)
