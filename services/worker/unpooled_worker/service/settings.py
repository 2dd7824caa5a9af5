import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field
from pydantic_settings import NoDecode

from unpooled.folders import cache_folder
from unpooled.protocol.messages import Name
from unpooled.settings import RankSettings, ServiceSettings, parse_address


def _pairs(given: object) -> object:
    """NAME=PATH pairs: a list from flags, or one variable with commas between them."""
    if isinstance(given, str):
        given = re.split(r",\s*(?=[\w .@+-]+=)", given)
    if not isinstance(given, list | tuple):
        return given
    pairs: dict[str, str] = {}
    for pair in given:
        name, _, path = map(str.strip, str(pair).partition("="))
        if not name or not path:
            raise ValueError(f"expected NAME=PATH, not {pair!r}")
        if name in pairs:
            raise ValueError(
                f"{name!r} is given twice; name a folder or a glob to serve several files as one"
            )
        pairs[name] = path
    return pairs


def _scheduler(url: str) -> str:
    parse_address(re.sub("^(tcp|tls)://", "", url))
    return url


class WorkerSettings(RankSettings, ServiceSettings):
    data: Annotated[dict[Name, str], NoDecode, BeforeValidator(_pairs)] = Field(
        min_length=1, max_length=1000, description="NAME=PATH for each dataset to serve."
    )
    split: Literal["rows", "columns", "blocks"] = Field(
        "rows", description="How the datasets are split among the parties: rows, columns or blocks."
    )
    person: str | None = Field(
        None, description="The column with each person's id, unless a source's TOML file says otherwise."
    )
    party: Name | None = Field(None, description="This party's name; with TLS, its certificate's.")
    policy: str = Field("strict", description="What may leave this party: strict, open, or a TOML file.")
    audit_path: Path | None = Field(
        None, description="The audit log; unless set, a file per party in the user's state folder."
    )
    cache_dir: Path = Field(
        default_factory=cache_folder,
        description="The folder for pages; unless set, in the user's cache folder.",
    )
    memory_limit: ByteSize = Field(
        ByteSize(1 << 30), ge=10**6, description="The memory for work on pages, such as 512MB."
    )
    threads: int = Field(
        default_factory=lambda: os.process_cpu_count() or 1,
        ge=1,
        le=1024,
        description="Threads for work on pages; unless set, one a core.",
    )
    dask_scheduler: Annotated[str, AfterValidator(_scheduler)] | None = Field(
        None,
        description="This party's own Dask scheduler, if it has one, as tcp://host:port or tls://host:port.",
    )
    models_dir: Path | None = Field(
        None, description="For the models that it helps to train; unless set, beside the audit log."
    )
    pulse_path: Path | None = Field(None, description="A file to keep fresh, for `unpooled pulse` to check.")

    @property
    def page_values(self) -> int:
        """It must not follow the threads, or neither would the cache's bytes stay the same."""
        return min(self.memory_limit // 256, 1 << 21)

    @property
    def page_threads(self) -> int:
        """A thread at work holds up to eight times a page's doubles."""
        return min(self.threads, self.memory_limit // (64 * self.page_values))
