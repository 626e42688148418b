"""A decode worker is a worker that also serves `Decode`."""

from baton.config.settings import Settings
from baton.engine.process import start_worker
from baton.protos.decode_pb2_grpc import add_DecodeServicer_to_server
from baton.services.decode.service import DecodeService


async def main(settings: Settings) -> None:
    if worker := await start_worker("decode", settings):
        worker.server.add("Decode", add_DecodeServicer_to_server, DecodeService(worker, settings))
        await worker.serve(*worker.work())
