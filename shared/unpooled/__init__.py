"""Pooled answers from unpooled data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpooled.protocol.errors import (
    AccessError,
    CollinearityError,
    ConvergenceError,
    DataError,
    DeadlineError,
    LimitError,
    LinkError,
    MembershipError,
    MismatchError,
    PeerError,
    PolicyError,
    SeparationError,
    SettingsError,
    StorageError,
    UnpooledError,
    UsageError,
)

if TYPE_CHECKING:
    from unpooled import sync
    from unpooled.analyses.boost import BoostedTrees
    from unpooled.analyses.covariance import Matrix
    from unpooled.analyses.crosstab import CrossTable
    from unpooled.analyses.describe import Description
    from unpooled.analyses.flow import CohortFlow
    from unpooled.analyses.glm import Regression
    from unpooled.analyses.groups import Groups
    from unpooled.analyses.histogram import Histograms
    from unpooled.analyses.report import Report
    from unpooled.analyses.table1 import Table1
    from unpooled.analyses.values import Values
    from unpooled.client.communicator import Communicator, communicator
    from unpooled.client.dataset import Dataset
    from unpooled.client.federation import Federation, connect
    from unpooled.client.local import local
    from unpooled.protocol.terms import PARTY, Bins, Event, Range

# Imported on first use, so that a command starts without what it does not need.
_LAZY = {
    "Bins": "protocol.terms",
    "BoostedTrees": "analyses.boost",
    "CohortFlow": "analyses.flow",
    "Communicator": "client.communicator",
    "CrossTable": "analyses.crosstab",
    "Dataset": "client.dataset",
    "Description": "analyses.describe",
    "Event": "protocol.terms",
    "Federation": "client.federation",
    "Groups": "analyses.groups",
    "Histograms": "analyses.histogram",
    "Matrix": "analyses.covariance",
    "PARTY": "protocol.terms",
    "Range": "protocol.terms",
    "Regression": "analyses.glm",
    "Report": "analyses.report",
    "Table1": "analyses.table1",
    "Values": "analyses.values",
    "communicator": "client.communicator",
    "connect": "client.federation",
    "local": "client.local",
}

__all__ = [
    "PARTY",
    "AccessError",
    "Bins",
    "BoostedTrees",
    "CohortFlow",
    "CollinearityError",
    "Communicator",
    "ConvergenceError",
    "CrossTable",
    "DataError",
    "Dataset",
    "DeadlineError",
    "Description",
    "Event",
    "Federation",
    "Groups",
    "Histograms",
    "LimitError",
    "LinkError",
    "Matrix",
    "MembershipError",
    "MismatchError",
    "PeerError",
    "PolicyError",
    "Range",
    "Regression",
    "Report",
    "SeparationError",
    "SettingsError",
    "StorageError",
    "Table1",
    "UnpooledError",
    "UsageError",
    "Values",
    "communicator",
    "connect",
    "local",
    "sync",
]


def __getattr__(name: str) -> Any:
    if name == "sync":
        return import_module("unpooled.sync")
    if name not in _LAZY:
        raise AttributeError(f"module 'unpooled' has no attribute {name!r}")
    return getattr(import_module(f"unpooled.{_LAZY[name]}"), name)
