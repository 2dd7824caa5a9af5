"""Pooled answers from unpooled data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpooled.errors import (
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
    from unpooled.baseline import CrossTable, Table1
    from unpooled.boosting import BoostedTrees
    from unpooled.dataset import Dataset
    from unpooled.distributions import Histograms, Matrix
    from unpooled.federation import Federation, connect
    from unpooled.groups import Groups
    from unpooled.local_federation import local
    from unpooled.rank import Communicator, communicator
    from unpooled.regression import Regression
    from unpooled.report import Report
    from unpooled.results import Description, Values
    from unpooled.terms import PARTY, Bins, Event, Range

# Imported on first use, so that a command starts without what it does not need.
_LAZY = {
    "Bins": "terms",
    "BoostedTrees": "boosting",
    "Communicator": "rank",
    "CrossTable": "baseline",
    "Dataset": "dataset",
    "Description": "results",
    "Event": "terms",
    "Federation": "federation",
    "Groups": "groups",
    "Histograms": "distributions",
    "Matrix": "distributions",
    "PARTY": "terms",
    "Range": "terms",
    "Regression": "regression",
    "Report": "report",
    "Table1": "baseline",
    "Values": "results",
    "communicator": "rank",
    "connect": "federation",
    "local": "local_federation",
}

__all__ = [
    "PARTY",
    "AccessError",
    "Bins",
    "BoostedTrees",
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
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'unpooled' has no attribute {name!r}")
    return getattr(import_module(f"unpooled.{_LAZY[name]}"), name)
