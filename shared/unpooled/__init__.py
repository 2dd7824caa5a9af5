"""Pooled answers from unpooled data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpooled.errors import (
    AccessError,
    DataError,
    DeadlineError,
    LimitError,
    LinkError,
    MembershipError,
    MismatchError,
    PeerError,
    PolicyError,
    SettingsError,
    StorageError,
    UnpooledError,
    UsageError,
)

if TYPE_CHECKING:
    from unpooled.dataset import Dataset
    from unpooled.federation import Federation, connect
    from unpooled.local_federation import local
    from unpooled.rank import Communicator, communicator
    from unpooled.results import Description, Values

# Imported on first use, so that a command starts without what it does not need.
_LAZY = {
    "Communicator": "rank",
    "Dataset": "dataset",
    "Description": "results",
    "Federation": "federation",
    "Values": "results",
    "communicator": "rank",
    "connect": "federation",
    "local": "local_federation",
}

__all__ = [
    "AccessError",
    "Communicator",
    "DataError",
    "Dataset",
    "DeadlineError",
    "Description",
    "Federation",
    "LimitError",
    "LinkError",
    "MembershipError",
    "MismatchError",
    "PeerError",
    "PolicyError",
    "SettingsError",
    "StorageError",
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
