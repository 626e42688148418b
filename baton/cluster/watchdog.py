"""Ends a service that is stuck, so that its requests move and it is started again."""

import asyncio
import faulthandler
import sys
from collections.abc import Callable

from baton.config.errors import CannotGoOn

CHECK_SECONDS = 1.0
# However short a step must be, a pause of the event loop may last this long.
LEAST_LOOP_SECONDS = 10.0


async def keep_watch(timeout: float, step_under_way: Callable[[], int | None]) -> None:
    """Raises CannotGoOn if one step lasts too long. A blocked event loop ends the process."""
    seen, waited, pause = None, 0.0, min(CHECK_SECONDS, timeout / 4)
    try:
        while True:
            # Its thread needs no GIL.
            patience = max(timeout, LEAST_LOOP_SECONDS)
            faulthandler.dump_traceback_later(patience, exit=True, file=sys.stderr)
            await asyncio.sleep(pause)
            step = step_under_way()
            seen, waited = step, waited + pause if step is not None and step == seen else 0
            if waited >= timeout:
                faulthandler.dump_traceback(sys.stderr)
                raise CannotGoOn(f"a step has run for --watchdog-timeout ({timeout:g} s)")
    finally:
        faulthandler.cancel_dump_traceback_later()
