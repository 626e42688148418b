"""The life of a rank that leads no worker."""

import asyncio
import signal
from functools import partial

from baton.cluster.member import first_of, freeze_heap, stop_signals
from baton.cluster.parent import report
from baton.config.errors import CannotGoOn, StartupError
from baton.engine.part import PLAIN, load_part
from baton.engine.ranks.group import Group


async def follow(group: Group) -> None:
    """Only the first rank on a machine speaks for it."""
    speaks = group.mesh.local_rank == 0
    progress = partial(report, "progress") if speaks else lambda stage: None
    try:
        with group.starting():
            part = load_part(group.settings, progress, group.begin(PLAIN), group)
            group.serve(part, part.runner.run)
    except StartupError:
        if speaks:
            raise
        await asyncio.wait([asyncio.wrap_future(group.lost)])  # Rank 0 tells of it, and ends.
        return
    freeze_heap()
    signals = stop_signals()
    if speaks:
        report("ready", f"machine {group.mesh.node} has joined its group")
    if (cause := await first_of(signals.get(), group.ending())) == signal.SIGTERM:
        group.leave(drains=True)
        cause = await first_of(signals.get(), group.ending())
    if isinstance(cause, str) and not group.is_leaving:
        raise CannotGoOn(cause)
