"""The kinds of request that this worker answers: one for each module of `analyses`."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from unpooled.protocol.errors import UsageError
from unpooled.protocol.replies import Reply
from unpooled.protocol.requests import Request
from unpooled_worker import analyses
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

KINDS = tuple(module.name for module in pkgutil.iter_modules(analyses.__path__))


class Analysis(NamedTuple):
    request: type[Request[Any, Any]]
    compute: Callable[[Any, Table, Release], Reply]


@cache
def analysis(kind: str) -> Analysis:
    if kind not in KINDS:
        raise UsageError(f"the request is malformed, or of a later release: there is no analysis {kind!r}")
    compute = importlib.import_module(f"{analyses.__name__}.{kind}").compute
    return Analysis(get_type_hints(compute)["request"], compute)
