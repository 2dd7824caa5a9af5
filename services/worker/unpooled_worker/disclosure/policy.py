"""What a party lets out."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, ValidationError

from unpooled.protocol.errors import PolicyError, SettingsError, explain
from unpooled.protocol.messages import Model
from unpooled.protocol.requests import Request
from unpooled_worker.sources.model import MAX_LABELS
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.agreement import Agreement
from unpooled_worker.tables.schema import listed

Minimum = Annotated[StrictInt, Field(ge=0, le=10**9)]
_RETIRED = (
    "bins",
    "boosting",
    "fixed_roster",
    "min_incomplete",
    "min_rows",
    "per_party",
    "per_row",
    "quantile_step",
)
_STRICT_IN_VERSION_1 = {"tail_rows": 11, "max_levels": 40}
_OPEN = {
    "min_parties": 1,
    "min_count": 0,
    "max_levels": MAX_LABELS,
    "dominance": 1.0,
    "rows_per_parameter": 0,
}


class Rules(Model):
    """The part of a policy that all parties apply. The defaults are `strict`."""

    base: Literal["strict", "open"] = "strict"
    min_parties: Minimum = 3
    min_count: Minimum = 11
    tail_rows: Minimum = 0
    rows_per_parameter: Minimum = 10
    max_levels: Annotated[StrictInt, Field(ge=0, le=MAX_LABELS)] = 100
    dominance: Annotated[float, Field(ge=0.1, le=1)] = 0.85

    @classmethod
    def strictest(cls, parties: Sequence[Rules]) -> Rules:
        merge: Any = {"max_levels": min, "dominance": min}  # and "strict" comes after "open"
        return Rules(
            **{key: merge.get(key, max)(getattr(p, key) for p in parties) for key in Rules.model_fields}
        )

    @property
    def least(self) -> int:
        """People behind a figure. Without `min_count`, a filter or a bin could pick a tail of its own."""
        return self.min_count if self.min_count > 1 else self.tail_rows

    @property
    def tail(self) -> int:
        return max(self.min_count, self.tail_rows)

    @property
    def protect(self) -> bool:
        """Whether any figure may be rounded or withheld."""
        limited = self.dominance < 1 or self.max_levels < MAX_LABELS or self.rows_per_parameter > 0
        return self.base == "strict" or self.tail > 1 or limited

    def in_words(self) -> str:
        if not self.protect:
            return "It has no rules: every figure is exact, however few people it describes."
        return (
            f"A figure that rests on fewer than {self.least} people is withheld, as is a model with under "
            f"{self.rows_per_parameter} people a parameter. A figure is rounded if it could give a withheld "
            f"one back, or if its people differ by fewer than {self.least} from an earlier exact one's."
        )


class Policy(Rules):
    """With what only this party checks. A list that is left out allows all, except `trusted`."""

    version: Literal[1, 2] = 2
    trusted: tuple[str, ...] = ()
    parties: tuple[str, ...] | None = None
    analysts: tuple[str, ...] | None = None
    datasets: tuple[str, ...] | None = None
    requests: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    closed_columns: tuple[str, ...] = ()
    retired: dict[str, Any] = Field(default_factory=dict)  # keys of version 1, as the file has them

    @classmethod
    def load(cls, setting: str, kinds: Sequence[str]) -> Self:
        """`strict`, `open`, or the path of a TOML file. `kinds` are those that its `requests` may list."""
        try:
            if setting.lower() in ("strict", "open"):
                return cls._of({"version": 2, "base": setting.lower()}, kinds)
            return cls._of(tomllib.loads(Path(setting).read_text("utf-8-sig")), kinds)
        except ValidationError as error:
            fault = explain(error).replace("is not known here", "there is no such rule")
        except OSError as error:
            fault = f"expected strict, open or a TOML file ({error.strerror})"
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            fault = f"not valid TOML in UTF-8 ({error})"
        except ValueError as error:
            fault = str(error)
        raise SettingsError(f"FEDERATED_POLICY: {setting}: {fault}")

    @classmethod
    def _of(cls, stated: dict[str, Any], kinds: Sequence[str]) -> Self:
        version = stated.setdefault("version", 2 if "trusted" in stated else 1)
        if version == 1 and "trusted" in stated:
            raise ValueError("trusted: it needs version = 2")
        if "retired" in stated:
            raise ValueError("retired: there is no such rule")
        retired = {key: stated.pop(key) for key in _RETIRED if key in stated}
        base = _OPEN if stated.get("base") == "open" else _STRICT_IN_VERSION_1 if version == 1 else {}
        policy = cls.model_validate(base | stated | {"retired": retired})
        if unknown := set(policy.requests or ()) - set(kinds):
            raise ValueError(f"requests: {min(unknown)!r} is not one of {', '.join(kinds)}")
        return policy

    @property
    def rules(self) -> Rules:
        return Rules.strictest([self])

    def closed(self, names: Sequence[str]) -> list[str]:
        allowed = None if self.columns is None else set(map(name_key, self.columns))
        barred = set(map(name_key, self.closed_columns))
        return [
            n for n in names if name_key(n) in barred or (allowed is not None and name_key(n) not in allowed)
        ]

    def names(self, analyst: str | None) -> bool:
        return "*" in self.trusted or analyst in self.trusted

    def trusts(self, analyst: str | None) -> bool:
        return self.names(analyst) or (self.base == "open" and not self.trusted)

    def admit_analyst(self, analyst: str | None) -> None:
        if self.analysts is not None and not {analyst, "*"} & {*self.analysts}:
            raise PolicyError(f"its policy does not serve {_who(analyst)} (analysts)")

    def admit_roster(self, parties: Sequence[str], whose: str = "its policy") -> None:
        if self.parties is not None and sorted(parties) != sorted(self.parties):
            raise PolicyError(f"{whose} names other parties than {listed(parties)} (parties)")

    def admit(self, request: Request[Any, Any], datasets: Sequence[str], analyst: str | None) -> None:
        """What holds for an approved study too."""
        self.admit_analyst(analyst)
        if self.requests is not None and not {request.permission, request.kind} & {*self.requests}:
            raise PolicyError(f"its policy does not allow {request.permission} requests (requests)")
        for dataset in datasets:
            if self.datasets is not None and dataset not in self.datasets:
                raise PolicyError(f"its policy does not open the dataset {dataset!r} (datasets)")
        # Under `open`, nothing takes the place of a retired key that forbade a kind of request.
        forbidden = self.retired.get({"boost": "boosting"}.get(request.kind, request.kind)) is False
        if request.kind == "per_row" and (self.protect or forbidden):
            raise PolicyError("its policy releases nothing per row; only `open` with no rules does")
        if forbidden and not self.names(analyst) and self.base == "open":
            raise PolicyError("its policy does not allow boosting (boosting)")

    def admit_unapproved(self, request: Request[Any, Any], analyst: str | None, viewed: bool) -> None:
        if not self.trusts(analyst) and (viewed or request.where or request.waive or not request.in_overview):
            raise PolicyError(
                f"its policy gives {_who(analyst)} only the overview: the schema, and describe, univar, "
                "histogram, quantiles and aggregates per column, with no view, where, by, bins or waive. "
                "For more, propose a study (unpooled study --help), or ask "
                f'each party to put version = 2 and trusted = ["{analyst or "*"}"] in its policy file'
            )

    def parties_needed(self, analyst: str | None) -> int:
        """A party that trusts the analyst by name has agreed to however few the parties are."""
        return 0 if self.names(analyst) else self.min_parties


def _who(analyst: str | None) -> str:
    return f"the analyst {analyst!r}" if analyst else "an analyst without a certificate"


def admit_parties(agreed: Agreement, needed: Sequence[int]) -> None:
    """`needed` has each party's number."""
    if agreed.split == "columns" or max(needed) <= 1:
        return
    if (fewest := agreed.columns.holders.sum(axis=0).min()) < max(needed):
        strictest = [
            party for party, count in zip(agreed.parties, needed, strict=True) if count == max(needed)
        ]
        raise PolicyError(
            f"the policy of {listed(strictest)} needs {max(needed)} parties to hold rows of each column "
            f"(min_parties), and there are {fewest}: {listed(agreed.parties)}. With fewer, "
            "propose a study, or it must list the analyst as trusted"
        )
