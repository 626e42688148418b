"""The step loop and its thread."""

import asyncio
from unittest import mock

import pytest

from baton.engine.assembly import assemble
from baton.engine.request import Request
from baton.engine.runner import Runner
from tests.rig.engines import settings_for


def test_a_step_that_fails_ends_the_loop_with_its_error(tiny):
    with mock.patch.object(Runner, "run", side_effect=MemoryError("no room")):
        engine = assemble(settings_for(tiny)).engine
    engine.submit(Request([1, 2], 3))
    with pytest.raises(ExceptionGroup) as failure:
        asyncio.run(asyncio.wait_for(engine.run(), 20))
    assert failure.group_contains(MemoryError, match="no room")
