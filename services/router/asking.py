"""A single call to whichever service of a role runs. If that one dies, another takes it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from baton.services.router.errors import RequestError
from baton.services.router.fleet.post import SUSPECT_DEATHS, L, Post
from baton.services.router.metrics import RouterMetrics

log = logging.getLogger(__name__)

T = TypeVar("T")


class Asking(Generic[L]):
    def __init__(
        self, post: Post[L], choose: Callable[[list[L]], L], metrics: RouterMetrics
    ) -> None:
        self._post, self._choose, self._metrics = post, choose, metrics
        self._trial = asyncio.Lock()

    async def ask(
        self, call: Callable[[L], Awaitable[T]], narrow: Callable[[list[L]], list[L]] = list
    ) -> T:
        """`call` raises ConnectionError if its service is lost. `narrow` keeps one or more."""
        for _ in range(SUSPECT_DEATHS):
            link = self._choose(narrow(await self._post.wait()))
            with contextlib.suppress(ConnectionError):
                return await call(link)
            self._metrics.failovers.labels(link.role, "dead").inc()
            await link.answers()  # Or it could be chosen again before its loss is known.
        async with self._trial:
            link = self._choose(narrow(await self._post.wait(lambda link: not link.doubts)))
            self._metrics.trials.labels(link.role).inc()
            with contextlib.suppress(ConnectionError):
                return await call(link)
            await link.answers()
        log.error(
            "a request fails: %s is the third %s that died with it", link.id, self._post.title
        )
        self._metrics.failovers_failed.labels(link.role, "suspect").inc()
        raise RequestError(None, f"each {self._post.title} that took this request died", 500)
