"""Every failure has a name, and keeps it when it crosses the wire."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class UnpooledError(Exception):
    """The base of every error that Unpooled raises."""


class SettingsError(UnpooledError):
    """A setting, or a file that a setting names, is missing or malformed."""


class UsageError(UnpooledError):
    """The caller asked for something that makes no sense."""


class DataError(UnpooledError):
    """A party's data cannot be read, or does not fit the other parties'.

    The message leaves the party, so it never holds a cell's value. `private` may, and stays there.
    """

    passing = False  # the system failed to read the file, which may be sound

    def __init__(self, message: str, private: str = "") -> None:
        super().__init__(message)
        self.private = private


class StorageError(UnpooledError):
    """A party's cache, audit log or Dask cluster cannot be used."""


class PolicyError(UnpooledError):
    """A party's policy refuses the request."""


class CollinearityError(UnpooledError):
    """A term of a model is a combination of the others."""


class SeparationError(UnpooledError):
    """A model predicts some rows perfectly, so an estimate has no finite value."""


class ConvergenceError(UnpooledError):
    """A model's fit did not settle."""


class AccessError(UnpooledError):
    """A certificate, role or signature does not allow this."""


class MembershipError(UnpooledError):
    """A rank, name or world size conflicts with the tracker's."""


class MismatchError(UnpooledError):
    """The ranks disagree about a round."""


class LimitError(UnpooledError):
    """A stated limit of size or rate was passed."""


class PeerError(UnpooledError):
    """Another rank or party died, left or failed."""


class DeadlineError(UnpooledError):
    """A rank or party did not arrive within the timeout."""


class LinkError(UnpooledError):
    """The tracker cannot be reached, or the connection to it broke."""


def by_name(name: str, message: str) -> UnpooledError:
    """Rebuild an error that another process reported."""
    kinds = {kind.__name__: kind for kind in UnpooledError.__subclasses__()}
    return kinds.get(name, UnpooledError)(message)


def explain(error: "ValidationError") -> str:
    """One line that names each field at fault."""
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")])
        )
        for fault in error.errors()
        if fault["type"] != "too_short" or error.error_count() == 1  # it would count only the valid items
    )
