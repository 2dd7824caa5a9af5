"""How well a model predicts: discrimination, calibration, confusion tables and lift."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, FiniteFloat
lazy from scipy import special

from unpooled.analyses.models import Figured
from unpooled.analyses.summaries import sizes_of
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Figures, following, marked, marks_of, value_of
from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import ModelName, OptionalVariable, Request, Spelling, as_numbers, held_as
from unpooled.protocol.terms import ColumnName
from unpooled.render.grid import Grid, rows_from, text_of
from unpooled.render.result import Drawn
lazy from unpooled.render import lines

Group = Annotated[
    OptionalVariable,
    Field(description="Also for each level of this column, event or set of bins, or of @party."),
]
TrainedModel = Annotated[ModelName, Field(description="A model that this federation trained: its file.")]
_MEANS = {"binary": ("brier", "log_loss"), "classes": ("log_loss", "accuracy")}
_CELLS = ("true_negatives", "false_positives", "false_negatives", "true_positives")


class Measured(Model):
    sizes: Figures  # the rows, and the events
    ranked: Figures  # the AUC, its standard error, the average precision, and KS
    means: Figures  # of the losses
    edges: Figures  # between the bands
    counts: Figures  # by band: the rows, and the events
    band_means: Figures  # by band: of the predictions, and of a numeric outcome
    confusion: Figures  # by outcome, whether the event is predicted, and threshold


class Evaluated(Reply):
    kind: Literal["binary", "numeric", "classes"]
    outcome: str
    rows: Figures  # used, and left out
    people: Figures | None
    parts: dict[str, Measured]  # by group, and last under "" for all the rows


def _ratio(above: Cell, *below: Cell) -> Cell:
    total = sum(value_of(cell) or 0 for cell in below)
    return following((value_of(above) or 0) / total if total else None, above, *below)


def _metrics(kind: str, part: Measured, confidence: float) -> Figured:
    rows, events = part.sizes.cells(int)
    means, found = part.means.cells(), {"rows": rows}
    if kind == "numeric":
        squared, _, around, shift = part.means.values
        with np.errstate(all="ignore"):
            explained = float(1 - squared / (around - shift * shift))
        return found | {
            "rmse": following(math.sqrt(squared), means[0]),
            "mae": means[1],
            "r2": following(explained, *means),
        }
    if kind == "binary":
        (auc, error, precision, ks), (value, spread) = part.ranked.cells(), part.ranked.values[:2]
        ends = (value + special.ndtri((1 + confidence) / 2) * spread * np.array([-1, 1])).clip(0, 1).tolist()
        found |= {"events": events, "auc": auc, "auc_std_error": error}
        found |= {
            f"auc_ci_{side}": following(end, auc, error)
            for side, end in zip(("low", "high"), ends, strict=True)
        }
        found |= {"pr_auc": precision, "ks": ks}
    return found | dict(zip(_MEANS[kind], means or [None, None], strict=True))


def _calibration(part: Measured) -> list[Figured]:
    edges, bands = [None, *part.edges.cells(), None], []
    for at in range(part.counts.values.shape[1]):
        (rows, *events), (predicted, *mean) = part.counts[:, at].cells(int), part.band_means[:, at].cells()
        bands.append(
            {"low": edges[at], "high": edges[at + 1], "rows": rows}
            | dict(zip(["events"], events, strict=False))
            | {"predicted": predicted, "observed": mean[0] if mean else _ratio(events[0], rows)}
        )
    return bands


@np.errstate(all="ignore")
def _lift(part: Measured) -> list[Figured]:
    """From the highest band down."""
    if len(counts := part.counts.values) < 2 or not counts.size:
        return []
    rows, events = np.cumsum(counts[:, ::-1], axis=1)
    shares = [rows / rows[-1], events / events[-1], (rows - events) / (rows - events)[-1]]
    keys, lows = ("share_of_rows", "share_of_events", "share_of_others", "lift"), [None, *part.edges.cells()]
    return [
        {"from": low}
        | {key: following(value, *part.counts.cells()) for key, value in zip(keys, own, strict=True)}
        for low, own in zip(lows[::-1], np.array([*shares, shares[1] / shares[0]]).T.tolist(), strict=True)
    ]


def _confusion(part: Measured, thresholds: NDArray[np.float64]) -> list[Figured]:
    tables = []
    for at, threshold in enumerate(thresholds[: part.confusion.values.shape[-1]].tolist()):
        tn, fp, fn, tp = cells = part.confusion[..., at].cells(int)
        rates = {
            "sensitivity": _ratio(tp, tp, fn),
            "specificity": _ratio(tn, tn, fp),
            "precision": _ratio(tp, tp, fp),
        }
        tables.append({"threshold": threshold} | dict(zip(_CELLS, cells, strict=True)) | rates)
    return tables


class Evaluation(Drawn):
    """Each of the `metrics` is an attribute too, as `calibration`, `lift` and `confusion` are.

    `groups[label]` has the same for each group.
    """

    def __init__(self, answer: Answered[Evaluated], request: Evaluate) -> None:
        self._reply, self.parties, self._request = answer.reply, answer.parties, request
        reply, self.outcome = self._reply, self._reply.outcome
        self._own = sizes_of(reply.rows, reply.people) | {"incomplete": reply.rows.cells(int)[1]}
        self._metrics = {
            name: _metrics(reply.kind, part, request.confidence) for name, part in reply.parts.items()
        }
        self._tables = {
            name: {
                "calibration": _calibration(part),
                "lift": _lift(part),
                "confusion": _confusion(part, request.cuts),
            }
            for name, part in reply.parts.items()
        }
        self.groups = {name: self._part(name) for name in reply.parts}
        self._whole = self.groups.pop("") | {key: value_of(cell) for key, cell in self._own.items()}
        self._whole |= marks_of([*self._own.items(), *self._named("")])
        self.metrics = {key: value_of(cell) for key, cell in self._metrics[""].items() if key != "rows"}

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_whole", ()):
            raise AttributeError(name)
        return self._whole[name]

    def _named(self, name: str) -> list[tuple[str, Cell]]:
        tables = [
            (key, cell) for key, rows in self._tables[name].items() for row in rows for cell in row.values()
        ]
        return [*self._metrics[name].items(), *tables]

    def _part(self, name: str) -> dict[str, Any]:
        tables = {key: [*map(marked, rows)] for key, rows in self._tables[name].items()}
        return marked(self._metrics[name]) | tables | marks_of(self._named(name))

    def _figures(self) -> dict[str, Any]:
        groups = {"groups": self.groups} if self._request.by else {}
        return {"parties": self.parties, "outcome": self.outcome} | self._whole | groups

    def _series(
        self, table: str, across: str, up: str, start: Any = ()
    ) -> dict[str, list[tuple[Cell, Cell]]]:
        found = {name or "all": own[table] for name, own in reversed(self._tables.items())}
        return {
            name: [*start, *((row[across], row[up]) for row in rows)] for name, rows in found.items() if rows
        }

    def drawings(self) -> dict[str, str]:
        plots: dict[str, Any] = {
            "ROC curve, through the bands' edges": ("lift", "share_of_others", "share_of_events", [(0, 0)]),
            "Calibration": ("calibration", "predicted", "observed"),
            "Events among the highest predictions": ("lift", "share_of_rows", "share_of_events", [(0, 0)]),
        }
        return {
            title: lines.drawn(series, own[1].replace("_", " "), own[2].replace("_", " "), diagonal=True)
            for title, own in plots.items()
            if (series := self._series(*own))
        }

    def _flat_grid(self) -> Grid:
        rows = [[name or "all", *own.values()] for name, own in self._metrics.items()]
        return Grid(["group", *self._metrics[""]], rows)

    def _grids(self) -> list[Grid]:
        title = f"Predictions of {self.outcome}: {rows_from(self._own, self.parties)}"
        notes = [f"Rows with no outcome or prediction: {text_of(self._own['incomplete'], ',')}."] * (
            self.incomplete != 0
        )
        rows = [
            [key.replace("_", " "), *(own[key] for own in self._metrics.values())]
            for key in self._metrics[""]
        ]
        grids = [
            Grid(
                ["metric", *(name or "all" for name in self._metrics)],
                rows,
                title,
                notes=notes,
                beside=self._own,
            )
        ]
        for key, first in self._tables[""].items():
            by = int(bool(self.groups))
            rows = [
                [*[name or "all"][:by], *row.values()]
                for name, own in self._tables.items()
                for row in own[key]
            ]
            heads = ["group"][:by] + [head.replace("_", " ") for head in next(iter(first), ())]
            grids += [Grid(heads, rows, key.capitalize(), keys=1 + by)] * bool(first)
        return grids


class Evaluate(Request[Evaluated, Evaluation]):
    """Measure how well a model predicts these rows."""

    kind, reply = "evaluate", Evaluated
    lets_out = (
        "Measures of fit such as the AUC, and counts of rows and events in bands of the prediction that each "
        "have enough people. No person's prediction."
    )

    model: TrainedModel = None
    _: KW_ONLY
    score: Annotated[
        ColumnName | None, Field(description="In place of a model: a column that is higher for the event.")
    ] = None
    outcome: Annotated[
        OptionalVariable,
        Field(description="A column, or an event such as Class=bad; the model's unless set."),
    ] = None
    by: Group = None
    thresholds: Annotated[
        ArrayLike,
        held_as(
            Annotated[tuple[FiniteFloat, ...], Field(max_length=100)],
            lambda given: sorted({*as_numbers(given)}),
        ),
        Spelling("numbers"),
        Field(description="A confusion table for each: from there on, the event is predicted. Default: 0.5."),
    ] = (0.5,)
    bands: Annotated[int, Field(ge=1, le=100, description="Of the prediction, before small ones merge.")] = 10
    confidence: Annotated[float, Field(gt=0, lt=1, description="The level of the interval.")] = 0.95

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.score) or (self.score and not self.outcome):
            raise UsageError("evaluate takes either a model, or a score and an outcome")

    @property
    def cuts(self) -> NDArray[np.float64]:
        return np.array(self.thresholds, float)

    def result(self, answer: Answered[Evaluated]) -> Evaluation:
        return Evaluation(answer, self)
