"""Sizes the KV pool."""

import logging

from baton.cache.layout import PoolLayout
from baton.config.errors import StartupError
from baton.config.host import GB, available_memory
from baton.config.settings import Settings

log = logging.getLogger(__name__)

# An interpreter with torch, and the step buffers.
WORKER_BYTES = 0.4 * GB
# A pool smaller than this would refuse ordinary requests.
FEWEST_TOKENS = 256


def pool_pages(settings: Settings, layout: PoolLayout, weight_bytes: int, shared: bool) -> int:
    """The workers on a machine split half of what their weights and processes leave."""
    workers, page_size = settings.local_workers, layout.page_size
    available = settings.memory_gb * GB if settings.memory_gb else available_memory()
    fixed = weight_bytes * (1 if shared else workers) + workers * WORKER_BYTES
    pages = int((available - fixed) / 2 / workers / layout.page_bytes)

    cap = settings.max_total_tokens
    if cap is not None and cap < page_size:
        raise StartupError(f"--max-total-tokens {cap} is less than one page of {page_size}")
    fewest = -(-min(cap or FEWEST_TOKENS, FEWEST_TOKENS) // page_size)
    if pages < fewest:
        needed = fixed + 2 * workers * fewest * layout.page_bytes
        raise StartupError(
            f"not enough memory: {settings.model_path} needs {needed / GB:.1f} GB here, of which "
            f"{weight_bytes / GB:.1f} GB are weights, and {available / GB:.1f} GB are available"
        )
    if cap is not None and cap // page_size > pages:
        log.warning("--max-total-tokens %d: memory allows only %d", cap, pages * page_size)
    return pages if cap is None else min(pages, cap // page_size)
