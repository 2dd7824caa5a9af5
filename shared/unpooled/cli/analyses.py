"""A command for each analysis of `Dataset`, with a flag for each described field of its request."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from cyclopts import Parameter
from pydantic.fields import FieldInfo

from unpooled.analyses.aggregate import Aggregate, Statistic
from unpooled.analyses.boost import Boost
from unpooled.analyses.table1 import Baseline
from unpooled.cli.asking import SIDES, Format, analysis_flags, ask, on_side, show, writable
from unpooled.cli.flags import flag, with_flags
from unpooled.client.dataset import Dataset
from unpooled.protocol.requests import TABLE_PARAMETERS, Request, Spelling
from unpooled.protocol.spellings import FORMS, names

Files = Annotated[Path, Parameter(help="One file, folder, glob or TOML file for each party.")]
As = Annotated[Format, Parameter(help="How to print the result.")]
Out = Annotated[
    Path | None,
    Parameter(help="Also write it to .docx, .tex or .csv; a plot to .svg, a model to .json, points to .sql."),
]
METHODS = [name for name, method in vars(Dataset).items() if hasattr(method, "request") and name != "boost"]


class RequestFlags:
    def __init__(self, request: type[Request[Any, Any]]) -> None:
        hints = get_type_hints(request, include_extras=True)
        self._parsers: dict[str, Callable[[Any], Any]] = {}
        self.flags: list[inspect.Parameter] = []
        for field in sorted(dataclasses.fields(request), key=lambda field: field.name in ("where", "waive")):
            notes = {type(note): note for note in getattr(hints[field.name], "__metadata__", ())}
            if FieldInfo not in notes or not notes[FieldInfo].description:
                continue
            form = FORMS[notes[Spelling].name if Spelling in notes else None]
            default = f"Default: {field.default}." if isinstance(field.default, str | int | float) else ""
            help = " ".join(filter(None, [notes[FieldInfo].description, form.help, default]))
            required = field.default is dataclasses.MISSING
            self.flags.append(
                flag(
                    field.name,
                    bool if isinstance(field.default, bool) else form.kind,
                    help,
                    "Parameters",
                    required,
                )
            )
            self._parsers[field.name] = form.parse

    def take(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes the request's flags out of the options, as the method's keywords."""
        given = {name: options.pop(name, None) for name in self._parsers}
        return {name: self._parsers[name](text) for name, text in given.items() if text is not None}


def _asked(
    name: str,
    request: type[Request[Any, Any]],
    asked: dict[str, Any],
    files: Sequence[Path],
    options: dict[str, Any],
    out: Path | None,
) -> Any:
    """Beside the files, another table is the files that its flag names, or the other side of a split."""
    others = {key: asked[key] for key in TABLE_PARAMETERS if key in asked}
    sides = {key: text for key, text in others.items() if text in SIDES and options.get("part")}
    more = {key: [*map(Path, names(text))] for key, text in others.items() if files and key not in sides}
    request.of(
        **(asked := asked | {key: key for key in more})
    )  # a mistake is found before anything is started
    if out:
        writable(out, [*files, *(path for paths in more.values() for path in paths)])

    def question(data: Dataset) -> Any:
        return getattr(data, name)(**asked | {key: on_side(data, text) for key, text in sides.items()})

    return ask(files, options, question, more)


def __getattr__(name: str) -> Callable[..., None]:
    if name not in METHODS:
        raise AttributeError(name)
    flags = RequestFlags(request := getattr(Dataset, name).request)

    def command(*files: Files, format: As = "table", out: Out = None, **options: Any) -> None:
        result = _asked(name, request, flags.take(options), files, options, out)
        show(result, format)
        if out:
            result.save(out)

    command.__name__, command.__doc__ = name, request.__doc__
    return analysis_flags(with_flags(*flags.flags)(command))


_AGGREGATE, _BOOST, _REPORT = RequestFlags(Aggregate), RequestFlags(Boost), RequestFlags(Baseline)


@analysis_flags
@with_flags(*_AGGREGATE.flags)
def aggregate(
    statistic: Statistic,
    /,
    *files: Files,
    per: Literal["column", "row"] | None = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Compute one statistic over the whole pooled table, or for each column or row.

    Parameters
    ----------
    statistic
        var and std divide by n - 1. Missing values are skipped.
    per
        One figure for each column or each row, instead of one in all.
    """
    axis, asked = {None: None, "column": 0, "row": 1}[per], _AGGREGATE.take(options)
    show(ask(files, options, lambda data: data.aggregate(statistic, axis, **asked)), format)


@analysis_flags
@with_flags(*_BOOST.flags)
def boost(*files: Files, out: Path = Path("model.json"), format: As = "table", **options: Any) -> None:
    """Train boosted trees on the pooled rows, and write an XGBoost JSON model.

    Parameters
    ----------
    out
        Where to write the model.
    """
    model = _asked("boost", Boost, _BOOST.take(options), files, options, out)
    model.save(out)
    show(model, format)


@analysis_flags
@with_flags(*_REPORT.flags)
def report(*files: Files, out: Path, title: str = "Study report", **options: Any) -> None:
    """Write one HTML page with the parties, missing data, Table 1, histograms and a correlation map.

    Parameters
    ----------
    out
        The file to write.
    title
        The page's heading.
    """
    asked = _REPORT.take(options)
    writable(out, files)
    ask(files, options, lambda data: data.report(title=title, **asked)).save(out)
    print(f"wrote {out}")
