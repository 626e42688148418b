"""`--load-format remote_instance`: a running worker pushes its checkpoint to a new one.

Its files go through a buffer at each end, by the transport of pages. So a copy suits any device.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import secrets
import shutil
import tempfile
import urllib.request
from io import BufferedReader
from pathlib import Path
from typing import Any

import grpc
import torch

from baton.cluster.parent import report
from baton.cluster.rpc import BROKEN, Channel, Context, describe_failure
from baton.cluster.trust import Trust
from baton.config.errors import StartupError
from baton.config.host import join_address
from baton.config.settings import Settings
from baton.kernels.device import HOST
from baton.models.shards import checkpoint_files
from baton.models.source import cache_root
from baton.models.spec import ModelSpec
from baton.models.weight_cache import WeightCache
from baton.protos import weights_pb2 as pb
from baton.protos.prefill_pb2 import Peer
from baton.protos.weights_pb2_grpc import WeightsStub
from baton.transfer.arena import Arena
from baton.transfer.nixl import NixlError
from baton.transfer.transport import Transport

log = logging.getLogger(__name__)

BLOCK_BYTES, BLOCKS = 1 << 20, 64
KEPT_COPIES = 4
# Nothing cancels a write, so the buffer of a copy that broke off is never freed.
ABANDONED: list[object] = []


class Buffer:
    def __init__(self, settings: Settings, name: str) -> None:
        blocks, name = (
            HOST.zeros(BLOCKS, BLOCK_BYTES, dtype=torch.uint8),
            f"{name}-{secrets.token_hex(4)}",
        )
        self.bytes = blocks.numpy().reshape(-1).data
        self.transport = Transport(settings, name, Arena(blocks, HOST))
        self.identity = self.transport.describe(Peer(id=name, address=name))


def blocks_for(size: int) -> list[int]:
    return list(range(-(-size // BLOCK_BYTES)))


async def send_checkpoint(spec: ModelSpec, settings: Settings, name: str, context: Context) -> None:
    if spec.info.load_format == "dummy":
        raise StartupError("its weights are random")
    files, cache = checkpoint_files(spec.folder, spec.info.load_format), WeightCache(settings)
    with contextlib.ExitStack() as stack:  # Open files outlast an update that removes them.
        contents = [stack.enter_context(file.open("rb")) for file in files]
        await send_files(spec.folder, files, contents, cache, Buffer(settings, name), context)


async def send_files(
    folder: Path,
    files: list[Path],
    contents: list[BufferedReader],
    cache: WeightCache,
    buffer: Buffer,
    context: Context,
) -> None:
    offer = pb.CopyOffer(sender=buffer.identity)
    for file in files:
        digest = await asyncio.to_thread(cache.file_digest, file)
        offer.files.add(name=str(file.relative_to(folder)), size=file.stat().st_size, digest=digest)
    await context.write(pb.CopyPart(offer=offer))
    while isinstance(ask := await context.read(), pb.CopyAsk):
        contents[ask.file].seek(ask.offset)
        size = await asyncio.to_thread(contents[ask.file].readinto, buffer.bytes)
        push = buffer.transport.push(ask.receiver, blocks_for(size), blocks_for(size))
        try:
            ABANDONED.append(buffer)
            payload = await asyncio.shield(push)
            ABANDONED.remove(buffer)
        except NixlError as error:
            raise StartupError(f"NIXL failed: {error}") from None
        await context.write(pb.CopyPart(size=size, payload=payload))


async def copy_from_peer(settings: Settings, trust: Trust) -> tuple[Path, str] | None:
    """The checkpoint, and the transport that it came by. None if no peer gives it."""
    try:
        addresses = await asyncio.to_thread(workers_of_seed, settings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("the seed instance does not list its workers: %s", error)
        addresses = []
    for address in addresses:
        report("progress", f"copying the weights from {address}")
        call = Channel(address, trust).stub(WeightsStub).Copy()
        try:
            return await receive_checkpoint(call, settings)
        except (*BROKEN, OSError, ValueError) as error:
            log.warning("%s does not give its weights: %s", address, describe_failure(error))
        finally:
            call.cancel()
    log.warning("no peer gives the weights, so they are read from %s", settings.model_path)
    return None


def workers_of_seed(settings: Settings) -> list[str]:
    host = settings.remote_instance_weight_loader_seed_instance_ip or ""
    seed = join_address(host, settings.remote_instance_weight_loader_seed_instance_service_port)
    key, scheme = (
        settings.admin_api_key or settings.api_key,
        "https" if settings.ssl_certfile else "http",
    )
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(f"{scheme}://{seed}/workers", headers=headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=settings.fill_timeout) as reply:
        rows = [row for row in json.load(reply) if row["state"] == "ready" and "numerics" in row]
    return [row["address"] for row in sorted(rows, key=lambda row: row["running"])]


async def receive_checkpoint(call: Any, settings: Settings) -> tuple[Path, str]:
    async def answer(ask: pb.CopyAsk | None) -> Any:
        async with asyncio.timeout(settings.fill_timeout if ask else None):
            if ask:
                await call.write(ask)
            if (part := await call.read()) is grpc.aio.EOF:
                raise ConnectionError("it ended the copy")
            return part

    offer, buffer = (await answer(None)).offer, Buffer(settings, "copy")
    way = buffer.transport.way_to(offer.sender)
    (copies := cache_root(settings) / "copies-1").mkdir(parents=True, exist_ok=True)
    names = "".join(f"{file.name} {file.digest}\n" for file in offer.files)
    if (folder := copies / hashlib.sha256(names.encode()).hexdigest()[:32]).exists():
        return folder, "cache"
    ABANDONED.append(buffer)
    with tempfile.TemporaryDirectory(prefix=".", dir=copies) as scratch:
        for number, file in enumerate(offer.files):
            path, digest = (Path(scratch) / "draft" / file.name).resolve(), hashlib.sha256()
            path.relative_to(Path(scratch).resolve())
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as content:
                while (offset := content.tell()) < file.size:
                    part = await answer(
                        pb.CopyAsk(receiver=buffer.identity, file=number, offset=offset)
                    )
                    buffer.transport.land(offer.sender, blocks_for(part.size), part.payload)
                    if not content.write(piece := buffer.bytes[: part.size]):
                        break
                    digest.update(piece)
            if digest.hexdigest() != file.digest:
                raise ValueError(f"{file.name} came with other content than it has there")
        if not folder.exists():  # Another worker of this machine may have been quicker.
            (Path(scratch) / "draft").rename(folder)
    ABANDONED.remove(buffer)
    older = sorted(copies.glob("[!.]*"), key=lambda each: each.stat().st_mtime)
    for each in older[:-KEPT_COPIES]:
        shutil.rmtree(each, ignore_errors=True)
    return folder, way
