"""What a worker brings to a fill, as sender or as receiver."""

from dataclasses import dataclass

from baton.cluster.trust import Trust
from baton.engine.loop import Engine
from baton.engine.metrics import WorkerMetrics
from baton.protos.prefill_pb2 import Peer
from baton.transfer.transport import Transport


@dataclass(frozen=True)
class FillEnd:
    engine: Engine
    transport: Transport
    identity: Peer
    metrics: WorkerMetrics
    # Seconds without progress after which the other end is given up.
    timeout: float
    trust: Trust
