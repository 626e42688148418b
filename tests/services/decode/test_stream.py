"""A decode worker's contract, spoken to directly."""

import queue

import grpc
import numpy as np

from baton.engine.request import Output, Outputs, Scores
from baton.protos.decode_pb2 import Command, Submit
from baton.protos.decode_pb2_grpc import DecodeStub
from baton.protos.generation_pb2 import Finish, SamplingParams
from baton.services.decode.wire import STEP_BYTES, write_steps
from tests.rig.servers import CREDENTIALS


def test_a_bad_submit_ends_alone_and_closing_the_stream_aborts_the_rest(scripted):
    commands = queue.Queue()
    for attempt, (ids, length) in enumerate([([99999], 1), ([], 1), ([1], 99999), ([1], 30000)]):
        sampling = SamplingParams(max_new_tokens=length)
        commands.put(Command(submit=Submit(attempt=attempt, prompt_ids=ids, sampling=sampling)))
    with scripted.counting() as grown:
        with grpc.insecure_channel(scripted.workers("decode")[0]["address"]) as channel:
            steps = DecodeStub(channel).Run(iter(commands.get, None), metadata=CREDENTIALS)
            *refusals, first = (next(steps) for _ in range(4))
        commands.put(None)
        scripted.assert_idle()
        assert grown("baton:computed_tokens_total") < 30000
    assert [step.notes[0].finish.reason for step in refusals] == [Finish.ABORT] * 3
    assert (first.attempts, first.counts) == ([3], [1])


def test_a_large_step_is_split():
    wide = np.zeros((1, 50_000), np.int64)
    outputs = [
        Output(key, [7], Scores(np.zeros(1), wide, wide, wide), [], None, None) for key in range(9)
    ]
    steps = list(write_steps(Outputs(others=outputs)))
    assert max(step.ByteSize() for step in steps) <= STEP_BYTES
    assert [step.attempts[note.entry] for step in steps for note in step.notes] == list(range(9))
