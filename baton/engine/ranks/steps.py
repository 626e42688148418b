"""Both ends of the stream that brings a rank its plans.

A step is committed only once every rank has finished it, so its pages are whole on all of them.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue

import grpc

from baton.engine.plan import Outcome, Plan, Result
from baton.engine.ranks.calls import Calls
from baton.engine.ranks.wire import pack_plan, unpack_plan

RunStep = Callable[[Plan], Outcome]


class Leading:
    def __init__(self, calls: Calls, followers: Sequence[int], run_step: RunStep) -> None:
        self._run_step = run_step
        self._queues = [SimpleQueue[bytes | None]() for _ in followers]
        self._finished = [
            calls.stream(rank, iter(queue.get, None))
            for rank, queue in zip(followers, self._queues, strict=True)
        ]

    def announce(self, plan: Plan) -> None:
        """At once, so that an earlier stage begins while this one works on the step before."""
        message = pack_plan(plan)
        for queue in self._queues:
            queue.put(message)

    def run(self, plan: Plan) -> Outcome:
        outcome = self._run_step(plan)

        def result() -> Result:
            for finished in self._finished:
                next(finished)
            return outcome() if callable(outcome) else outcome

        return result

    def close(self) -> None:
        for queue in self._queues:
            queue.put(None)


def following(
    plans: Iterator[bytes], run_step: RunStep, on_failure: Callable[[Exception], None]
) -> Iterator[bytes]:
    """Yields for each step that has ended. On a GPU, the next has been launched by then."""
    outcomes = SimpleQueue[Outcome | None]()

    def take_steps() -> None:
        try:
            with suppress(grpc.RpcError):  # The leader has gone, which the watch reports.
                for message in plans:
                    outcomes.put(run_step(unpack_plan(message)))
        except Exception as error:
            on_failure(error)
        outcomes.put(None)

    threading.Thread(target=take_steps, name="step", daemon=True).start()
    for outcome in iter(outcomes.get, None):
        if callable(outcome):
            outcome()
        yield b""
