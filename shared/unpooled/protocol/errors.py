"""Every failure has a name, and keeps it when it crosses the wire."""

lazy from pydantic import ValidationError


class UnpooledError(Exception):
    """The base of every error that Unpooled raises."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows. The message says it all, and the frames would be ours."""
        return [f"{type(self).__name__}: {self}"]


class SettingsError(UnpooledError):
    """A setting, or a file that a setting names, is missing or malformed."""


class UsageError(UnpooledError):
    """The caller asked for something that makes no sense."""


class StudyError(UsageError):
    """A study file has faults. `faults` has each by its place in the file."""

    def __init__(self, message: str, faults: dict[str, str] | None = None) -> None:
        self.faults = faults or {}
        self.lines = [message, *(f"  {place}: {fault}" for place, fault in self.faults.items())]
        super().__init__("\n".join(self.lines))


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


class ApprovalError(PolicyError):
    """A party has not approved the study, or no longer does."""


class CollinearityError(UnpooledError):
    """A term of a model is a combination of the others."""


class SeparationError(UnpooledError):
    """A model predicts some rows perfectly, so an estimate has no finite value."""


class ConvergenceError(UnpooledError):
    """A model's fit did not settle."""


class AccessError(UnpooledError):
    """A certificate, role or signature does not allow this."""


class FinalRefusal(AccessError):
    """Trying again cannot help, as when a certificate is revoked, and may lock an account at a proxy."""


class UnknownIssuer(AccessError):
    """No authority in the trust root issued a certificate, so what it signed is neither true nor false."""


class MembershipError(UnpooledError):
    """A rank, name or world size conflicts with the tracker's."""


class MismatchError(UnpooledError):
    """The ranks disagree about a round."""


class LimitError(UnpooledError):
    """A stated limit of size or rate was passed."""


class BusyError(LimitError):
    """A party is at work on another study's analysis."""


class PeerError(UnpooledError):
    """Another rank or party died, left or failed."""


class DeadlineError(UnpooledError):
    """A rank or party did not arrive within the timeout."""


class LinkError(UnpooledError):
    """The tracker cannot be reached, or the connection to it broke."""


def name_of(error: UnpooledError) -> str:
    """Its class and that class's bases, so that a process which lacks the one finds the nearest other."""
    return ".".join(kind.__name__ for kind in type(error).__mro__ if UnpooledError in kind.__mro__[1:])


def by_name(name: str, message: str) -> UnpooledError:
    """Rebuild an error that another process reported."""
    kinds = [UnpooledError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    known = {kind.__name__: kind for kind in kinds}
    return next((known[part] for part in name.split(".") if part in known), UnpooledError)(message)


# In place of pydantic's wording, which speaks of its own types.
_EXPECTED = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "dict": "names with their values",
    "tuple": "a list",
    "list": "a list",
    "sequence": "a list",
}
_WORDING = {
    "missing": "is required",
    "missing_argument": "is required",
    "extra_forbidden": "is not known here",
    "unexpected_keyword_argument": "is not known here",
    "literal_error": "expected {expected}",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "too_short": "needs at least {min_length}",
    "too_long": "may have at most {max_length}",
    "string_too_long": "may have at most {max_length} characters",
    "string_pattern_mismatch": "has a character that is not allowed, or is empty or too long",
    "value_error": "{error}",
}


def explain(error: ValidationError) -> str:
    """One line that names each field at fault."""
    faults = []
    for fault in error.errors():
        kind, place = fault["type"], ".".join(part for part in fault["loc"] if isinstance(part, str))
        if kind == "too_short" and error.error_count() > 1:  # it would count only the valid items
            continue
        text = f"expected {wanted}" if (wanted := _EXPECTED.get(kind.partition("_")[0])) else fault["msg"]
        text = _WORDING[kind].format(**fault.get("ctx", {})) if kind in _WORDING else text
        faults.append(f"{place}: {text}" if place else text)
    return "; ".join(dict.fromkeys(faults))
