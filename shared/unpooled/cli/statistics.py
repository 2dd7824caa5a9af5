"""The commands that give statistics of a dataset's columns."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from unpooled.cli.asking import Format, analysis_flags, ask, names, show
from unpooled.cli.picking import ByFlag, WhereFlag, picked
from unpooled.protocol.errors import UsageError
from unpooled.protocol.requests import Statistic
from unpooled.render.grid import Grid, Shown

Files = Annotated[Path, Parameter(help="One file, folder, glob or TOML file for each party.")]
Columns = Annotated[str | None, Parameter(help="Only these columns, with commas between them.")]
As = Annotated[Format, Parameter(help="How to print the result.")]


def numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(word) for word in re.split(r"[\s,;]+", text.strip())]
    except ValueError:
        raise UsageError(f"{flag}: expected numbers with commas between them") from None


@analysis_flags
def describe(
    *files: Files,
    nominal: str | None = None,
    columns: Columns = None,
    where: WhereFlag = None,
    by: ByFlag = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Summarise every column of the pooled table. JSON and CSV have more figures than the table.

    Parameters
    ----------
    nominal
        Numeric columns that hold categories, with commas between them.
    """
    asked: dict[str, Any] = {"nominal": names(nominal) or (), "columns": names(columns), **picked(where, by)}
    show(ask(files, options, lambda data: data.describe(**asked)), format)


@dataclass(frozen=True)
class _Whole(Shown):
    statistic: str
    value: float

    def grids(self) -> list[Grid]:
        return [Grid([self.statistic], [[self.value]], digits=15)]

    def to_dict(self) -> dict[str, Any]:
        return {self.statistic: self.value}


@analysis_flags
def aggregate(
    statistic: Statistic,
    /,
    *files: Files,
    per: Literal["column", "row"] | None = None,
    columns: Columns = None,
    where: WhereFlag = None,
    by: ByFlag = None,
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
    axis = {None: None, "column": 0, "row": 1}[per]
    asked = picked(where, by)
    result = ask(
        files, options, lambda data: data.aggregate(statistic, axis, columns=names(columns), **asked)
    )
    show(result if per or by else _Whole(statistic, result), format)


@analysis_flags
def quantile(
    *files: Files,
    q: Annotated[str, Parameter(name=["--q", "-q"])] = "0.25,0.5,0.75",
    columns: Columns = None,
    where: WhereFlag = None,
    by: ByFlag = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Compute exact quantiles of each column, as numpy defines them.

    Parameters
    ----------
    q
        Numbers from 0 to 1, with commas between them.
    """
    shares, asked = numbers(q, "--q"), picked(where, by)
    show(ask(files, options, lambda data: data.quantile(shares, columns=names(columns), **asked)), format)


@analysis_flags
def univar(
    *files: Files,
    types: str,
    columns: Columns = None,
    where: WhereFlag = None,
    by: ByFlag = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Compute SystemDS's 17 univariate statistics for each column.

    Parameters
    ----------
    types
        A code for each column, with commas between them, or a file of those: 1 scale, 2 nominal, 3 ordinal.
    """
    try:
        listed = types if re.fullmatch(r"[\d\s.,;-]*", types) else Path(types).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"--types: neither codes nor a readable file ({error})") from None
    codes, asked = numbers(listed, "--types"), picked(where, by)
    show(ask(files, options, lambda data: data.univar(codes, columns=names(columns), **asked)), format)
