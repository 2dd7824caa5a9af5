"""The commands of a study: tables, histograms, matrices, models and the report."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.asking import analysis_flags, ask, names, show
from unpooled.cli.picking import ByFlag, WhereFlag, picked, variable, variables
from unpooled.cli.statistics import As, Columns, Files, numbers
from unpooled.protocol.errors import UsageError
from unpooled.protocol.requests import Family

Nominal = Annotated[
    str | None, Parameter(help="Numeric columns that hold categories, with commas between them.")
]
Repeated = Annotated[list[str] | None, Parameter(negative=())]


@analysis_flags
def table1(
    *files: Files,
    by: ByFlag = None,
    where: WhereFlag = None,
    columns: Columns = None,
    nominal: Nominal = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Make a baseline table: means, medians and counts by group, with standardised differences and tests."""
    asked: dict[str, Any] = picked(where, by) | {"columns": names(columns), "nominal": names(nominal) or ()}
    show(ask(files, options, lambda data: data.table1(**asked)), format)


@analysis_flags
def crosstab(
    *files: Files, row: str, column: str, where: WhereFlag = None, format: As = "table", **options: Any
) -> None:
    """Count the rows with each pair of levels, and test for independence.

    Parameters
    ----------
    row
        A column, an event such as num>0, or bins such as age:40,60.
    column
        The same, to go across. One of the two must be a plain column.
    """
    down, across, conditions = variable(row), variable(column), picked(where, None)["where"]
    show(ask(files, options, lambda data: data.crosstab(down, across, where=conditions)), format)


@analysis_flags
def histogram(
    *files: Files, columns: Columns = None, bins: str | None = None, format: As = "table", **options: Any
) -> None:
    """Count each numeric column's values in bins.

    Parameters
    ----------
    bins
        How many, or their edges with commas between them; round edges unless set.
    """
    asked = None if bins is None else int(bins) if bins.isdecimal() else numbers(bins, "--bins")
    show(ask(files, options, lambda data: data.histogram(columns=names(columns), bins=asked)), format)


@analysis_flags
def cov(*files: Files, columns: Columns = None, format: As = "table", **options: Any) -> None:
    """Compute the covariance of each pair of numeric columns, over the rows that have both."""
    show(ask(files, options, lambda data: data.cov(columns=names(columns))), format)


@analysis_flags
def corr(*files: Files, columns: Columns = None, format: As = "table", **options: Any) -> None:
    """Compute Pearson's correlation of each pair of numeric columns, over the rows that have both."""
    show(ask(files, options, lambda data: data.corr(columns=names(columns))), format)


@analysis_flags
def glm(
    *files: Files,
    outcome: str,
    predictors: Repeated = None,
    family: Family = "gaussian",
    nominal: Nominal = None,
    reference: Repeated = None,
    confidence: float = 0.95,
    max_iterations: int = 100,
    format: As = "table",
    **options: Any,
) -> None:
    """Fit a linear, logistic or Poisson regression to the rows that have all of its columns.

    Parameters
    ----------
    outcome
        A numeric column or, for the binomial family, an event such as num>0 or preterm=Yes.
    predictors
        Columns or @party, with commas between them. Repeat it for each event or set of bins.
    family
        With the identity, logit and log link, in that order.
    reference
        COLUMN=LEVEL, to compare that column's other levels with; the first in order unless set.
    confidence
        The level of the intervals.
    max_iterations
        After so many, a fit that has not settled is an error.
    """
    if not all("=" in pair for pair in reference or ()):
        raise UsageError("--reference: expected COLUMN=LEVEL")
    asked: dict[str, Any] = {
        "outcome": variable(outcome),
        "predictors": variables(predictors),
        "family": family,
        "nominal": names(nominal) or (),
        "reference": dict(pair.split("=", 1) for pair in reference or ()),
        "confidence": confidence,
        "max_iterations": max_iterations,
    }
    show(ask(files, options, lambda data: data.glm(**asked)), format)


@analysis_flags
def report(
    *files: Files,
    out: Path,
    by: ByFlag = None,
    columns: Columns = None,
    nominal: Nominal = None,
    title: str = "Study report",
    **options: Any,
) -> None:
    """Write one HTML page with the parties, missing data, Table 1, histograms and a correlation map.

    Parameters
    ----------
    out
        The file to write.
    title
        The page's heading.
    """
    if (
        out.is_dir()
        or not out.parent.is_dir()
        or (out.exists() and any(f.exists() and out.samefile(f) for f in files))
    ):
        raise UsageError(
            f"--out: {out} is a folder, is one of the data files, or lies in no folder that exists"
        )
    asked: dict[str, Any] = {"columns": names(columns), "nominal": names(nominal) or (), "title": title}
    groups = variables(by) or None
    ask(files, options, lambda data: data.report(groups, **asked)).save(out)
    print(f"wrote {out}")
