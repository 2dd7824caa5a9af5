"""A dataset as its party names it. A change to its TOML file counts like a change to the data."""

import threading
from concurrent.futures import Future
from functools import partial

from unpooled_worker.pages import Watch
from unpooled_worker.sources import Source
from unpooled_worker.storage.cache import CachedSource
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.shard import Shard

from .settings import WorkerSettings


class Served:
    def __init__(self, path: str, settings: WorkerSettings, engine: Engine) -> None:
        self._describe = partial(Source.at, path, settings.split, settings.person)
        self._cache = partial(
            CachedSource, cache_dir=settings.cache_dir, page_values=settings.page_values, engine=engine
        )
        self._fixed = not path.lower().endswith(".toml")
        self._cached = self._cache(self._describe())
        self._lock = threading.Lock()

    def _latest(self) -> CachedSource:
        if not self._fixed:
            with self._lock:
                if (source := self._describe()) != self._cached.source:
                    self._cached.abandon()
                    self._cached = self._cache(source)
        return self._cached

    def is_built(self) -> bool:
        return self._cached.is_built()

    def start(self) -> Future[Shard]:
        return self._latest().start()

    def current(self, watch: Watch) -> Shard:
        return self._latest().current(watch)

    def close(self) -> None:
        self._cached.close()
