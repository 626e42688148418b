"""A prefill worker is a worker that takes no requests, so it never samples.

All that it does is serve `Fill` and `Pooling`. Decode workers serve those too, so they live in
baton.engine.
"""

from baton.config.settings import Settings
from baton.engine.process import start_worker


async def main(settings: Settings) -> None:
    if worker := await start_worker("prefill", settings):
        await worker.serve(*worker.work())
