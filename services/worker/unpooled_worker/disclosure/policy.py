"""What a party lets out. Every rule says how the parties' values merge into the strictest."""

import math
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, StrictBool, StrictInt, ValidationError, field_validator

from unpooled.protocol.errors import PolicyError, SettingsError, explain
from unpooled.protocol.messages import Model
from unpooled.protocol.requests import AnyRequest, Request
from unpooled.protocol.terms import Edges
from unpooled_worker.sources.model import MAX_LABELS
from unpooled_worker.sources.source import name_key

KINDS = tuple(request.model_fields["kind"].default for request in get_args(AnyRequest))


@dataclass(frozen=True)
class Strictest:
    of: Callable[[list[Any]], Any]


Minimum = Annotated[StrictInt, Field(ge=0, le=10**9), Strictest(max)]
Permission = Annotated[StrictBool, Strictest(all)]
DeclaredBins = dict[Annotated[str, AfterValidator(name_key)], Edges] | None


def _common_bins(parties: list[DeclaredBins]) -> DeclaredBins:
    """The edges that all declare. A party with None, as under `open`, accepts any."""
    stated = [bins for bins in parties if bins is not None]
    if not stated:
        return None
    common = {
        name: tuple(edge for edge in edges if all(edge in bins.get(name, ()) for bins in stated))
        for name, edges in stated[0].items()
    }
    return {name: edges for name, edges in common.items() if edges}


class Rules(Model):
    """The part of a policy that all parties apply. The defaults are `strict`."""

    min_rows: Minimum = 11
    min_parties: Minimum = 3
    min_count: Minimum = 11
    tail_rows: Minimum = 11
    max_levels: Annotated[StrictInt, Field(ge=0, le=MAX_LABELS), Strictest(min)] = 40
    dominance: Annotated[float, Field(ge=0.1, le=1), Strictest(min)] = 0.85
    quantile_step: Annotated[
        StrictInt, Field(ge=0), Strictest(lambda steps: math.lcm(*filter(None, steps)) * any(steps))
    ] = 5
    per_row: Permission = False
    per_party: Permission = False
    min_incomplete: Minimum = 3
    rows_per_parameter: Minimum = 10
    bins: Annotated[DeclaredBins, Strictest(_common_bins)] = Field(default_factory=dict)
    boosting: Permission = False

    @classmethod
    def strictest(cls, parties: Sequence["Rules"]) -> Self:
        merged = {}
        for name, rule in cls.model_fields.items():
            (merge,) = (mark for mark in rule.metadata if isinstance(mark, Strictest))
            merged[name] = merge.of([getattr(party, name) for party in parties])
        return cls(**merged)


_OPEN = {
    "min_rows": 0,
    "min_parties": 1,
    "min_count": 0,
    "tail_rows": 0,
    "max_levels": MAX_LABELS,
    "dominance": 1.0,
    "quantile_step": 0,
    "per_row": True,
    "per_party": True,
    "min_incomplete": 0,
    "rows_per_parameter": 0,
    "bins": None,
    "boosting": True,
    "fixed_roster": False,
}


class Policy(Rules):
    """With what only this party checks. A list that is left out allows all."""

    version: Literal[1] = 1
    base: Literal["strict", "open"] = "strict"
    fixed_roster: StrictBool = True
    parties: tuple[str, ...] | None = None
    analysts: tuple[str, ...] | None = None
    datasets: tuple[str, ...] | None = None
    requests: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    closed_columns: tuple[str, ...] = ()

    @field_validator("requests")
    @classmethod
    def _known_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := set(kinds) - set(KINDS):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(KINDS)}")
        return kinds

    @classmethod
    def load(cls, setting: str) -> Self:
        """`strict`, `open`, or the path of a TOML file."""
        try:
            named = setting.lower() in ("strict", "open")
            stated = (
                {"base": setting.lower()} if named else tomllib.loads(Path(setting).read_text("utf-8-sig"))
            )
            return cls.model_validate((_OPEN if stated.get("base") == "open" else {}) | stated)
        except ValidationError as error:
            fault = explain(error).replace("is not known here", "there is no such rule")
        except OSError as error:
            fault = f"expected strict, open or a TOML file ({error.strerror})"
        except ValueError as error:
            fault = f"not valid TOML in UTF-8 ({error})"
        raise SettingsError(f"FEDERATED_POLICY: {setting}: {fault}")

    @property
    def rules(self) -> Rules:
        return Rules(**{name: getattr(self, name) for name in Rules.model_fields})

    def closed(self, names: Sequence[str]) -> list[str]:
        allowed = None if self.columns is None else set(map(name_key, self.columns))
        barred = set(map(name_key, self.closed_columns))
        return [
            n for n in names if name_key(n) in barred or (allowed is not None and name_key(n) not in allowed)
        ]

    def admit(self, request: Request, analyst: str | None) -> None:
        if self.analysts is not None and analyst not in self.analysts:
            who = f"the analyst {analyst!r}" if analyst else "an analyst without a certificate"
            raise PolicyError(f"its policy does not serve {who} (analysts)")
        if self.requests is not None and request.kind not in self.requests:
            raise PolicyError(f"its policy does not allow {request.kind} requests (requests)")
        for dataset in request.datasets:
            if self.datasets is not None and dataset not in self.datasets:
                raise PolicyError(f"its policy does not open the dataset {dataset!r} (datasets)")
