"""A federation on this machine, over the caller's own files: a tracker, and a worker process per party."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from unpooled.client.launching import Datasets, launched
lazy from unpooled.client.federation import Federation, connected
lazy from unpooled.protocol.requests import OnProgress


@asynccontextmanager
async def local(
    datasets: Datasets,
    *,
    split: Literal["rows", "columns", "blocks"] = "rows",
    parties: Sequence[str] | None = None,
    person: str | None = None,
    tls: bool = False,
    progress: OnProgress | None = None,
    **settings: Any,
) -> AsyncIterator[Federation]:
    """Serve each dataset's paths or data frames, one per party, for as long as the block runs.

    `person` names the column with each person's id, in every dataset whose TOML file does not.
    The settings are `policy` (here `open` unless set), `timeout`, `cache_dir`, `memory_limit`, `threads`
    and `dask_scheduler`. Only this process can ask. With `tls`, the members also have certificates.
    """
    async with (
        launched(datasets, split, parties, person, tls, **settings) as started,
        connected(started.settings, progress, started) as federation,
    ):
        yield federation
