"""Each rank's gRPC server, on which the others call its work by name, and by which they watch it.

It runs on threads, since ranks call each other while they load, and from the threads of tiers.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from baton.cluster.rpc import (
    CREDENTIAL,
    LEAN,
    SERVICE_OPTIONS,
    add_port,
    free_address,
    open_channel,
)
from baton.cluster.trust import Trust
from baton.config.errors import CannotGoOn, StartupError
from baton.config.host import join_address
from baton.engine.ranks.wire import pack, unpack

log = logging.getLogger(__name__)

SERVICE = "baton.v1.Rank"
# Each watcher and each push holds one. They are made only as they are needed.
MOST_THREADS = 1024


class Calls:
    def __init__(self, host: str, rank: int, trust: Trust) -> None:
        self._rank, self._trust = rank, trust
        self._closed = threading.Event()
        self.work: dict[str, Callable[..., Any]] = {"stay": self._closed.wait}
        # From a stream of messages to a stream of answers.
        self.follow: Callable[[Iterator[bytes]], Iterator[bytes]] = iter
        # Its result says which rank has died or fallen silent.
        self.lost: Future[str] = Future()
        self.lost.set_running_or_notify_cancel()
        self._threads = ThreadPoolExecutor(MOST_THREADS, "rank")
        self._metadata = ((CREDENTIAL, trust.sign("call")),)
        self._channels: list[grpc.Channel] = []
        self._watches: list[object] = []

        methods: dict[str, Any] = {
            "Call": grpc.unary_unary_rpc_method_handler(self._serve),
            "Follow": grpc.stream_stream_rpc_method_handler(self._serve_stream),
        }
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        self._server = grpc.server(self._threads, handlers, options=SERVICE_OPTIONS + LEAN)
        port = add_port(self._server, free_address(host, 0, "--advertise-host"), trust.certificates)
        self.address = join_address(host, port)
        self._server.start()

    def connect(self, addresses: Sequence[str]) -> None:
        """Rank 0 watches all the others, and they watch it."""
        self._channels = [open_channel(each, self._trust.certificates, grpc) for each in addresses]
        for rank in [0] if self._rank else range(1, len(addresses)):
            self._watches.append(watch := self._call(rank, pack(["stay"])))
            watch.add_done_callback(partial(self._lose, rank))

    def start(self, rank: int, name: str, *given: object) -> Future[Any]:
        """It fails with StartupError if the work does, and with CannotGoOn if the rank is lost."""
        if rank == self._rank:
            return self._threads.submit(self.work[name], *given)
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def end(call: Any) -> None:
            if call.code() == grpc.StatusCode.OK:
                outcome.set_result(unpack(call.result()))
            elif call.code() == grpc.StatusCode.INVALID_ARGUMENT:
                outcome.set_exception(StartupError(f"rank {rank}: {call.details()}"))
            else:
                outcome.set_exception(CannotGoOn(self._lose(rank, call)))

        self._call(rank, pack([name, *given])).add_done_callback(end)
        return outcome

    def each(self, ranks: Iterable[int], name: str, *given: object) -> list[Any]:
        return all_results([self.start(rank, name, *given) for rank in ranks])

    def stream(self, rank: int, messages: Iterator[bytes]) -> Iterator[bytes]:
        """The answers of that rank's `follow`. The messages are sent from now on."""
        method: Any = self._channels[rank].stream_stream(f"/{SERVICE}/Follow")
        call = method(messages, metadata=self._metadata)

        def answers() -> Iterator[bytes]:
            with suppress(grpc.RpcError):
                yield from call
            raise CannotGoOn(self._lose(rank, call))

        return answers()

    def close(self) -> None:
        self._closed.set()
        self._server.stop(None)
        for channel in self._channels:
            channel.close()

    def _call(self, rank: int, message: bytes) -> Any:
        method: Any = self._channels[rank].unary_unary(f"/{SERVICE}/Call")
        return method.future(message, metadata=self._metadata)

    def _lose(self, rank: int, call: Any) -> str:
        is_foreign = call.code() == grpc.StatusCode.UNAUTHENTICATED
        what = "has another --cluster-token" if is_foreign else "has died or does not answer"
        with suppress(InvalidStateError):  # Only the first loss is a cause.
            self.lost.set_result(f"rank {rank} {what}")
        return self.lost.result()

    def _admit(self, context: grpc.ServicerContext) -> None:
        credential = dict(context.invocation_metadata()).get(CREDENTIAL, "")
        if not self._trust.accepts(str(credential), "call"):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "it has another --cluster-token")

    def _serve(self, message: bytes, context: grpc.ServicerContext) -> bytes:
        self._admit(context)
        try:
            name, *given = unpack(message)
            return pack(self.work[name](*given))
        except Exception as error:  # The caller decides what comes of it.
            log.debug("a call from another rank fails", exc_info=True)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, (str(error) or repr(error))[:1000])

    def _serve_stream(
        self, messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        self._admit(context)
        return self.follow(messages)


def all_results(futures: Sequence[Future[Any]]) -> list[Any]:
    """It raises only once all have ended."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]
