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
    from unpooled.rank import Communicator, communicator

# Imported on first use, so that a command starts without what it does not need.
_LAZY = {
    "Communicator": "rank",
    "communicator": "rank",
}

__all__ = [
    "AccessError",
    "Communicator",
    "DataError",
    "DeadlineError",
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
    "communicator",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'unpooled' has no attribute {name!r}")
    return getattr(import_module(f"unpooled.{_LAZY[name]}"), name)
