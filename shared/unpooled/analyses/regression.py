"""A fitted regression, as the analyst gets it."""

from typing import Any

import numpy as np

from unpooled.analyses.models import WITH_DISPERSION, Figured, Fitted, ModelRequest
from unpooled.analyses.summaries import sizes_of
from unpooled.analyses.trained import Trained
from unpooled.protocol.errors import PolicyError, UsageError
from unpooled.protocol.figures import Cell, Withheld, following, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.terms import written
from unpooled.render.grid import Grid, p_value, rows_from, text_of
lazy from unpooled.analyses import predictions
lazy from unpooled.render import plots
lazy from unpooled.scoring.scorers import Scorer

_TITLES = {
    "mean": "Adjusted means",
    "difference": "Their differences",
    "ratio": "Their ratios",
    "contrast": "Contrasts",
}


def plain_values(terms: dict[str, Figured]) -> dict[str, dict[str, Any]]:
    return {term: {key: value_of(cell) for key, cell in cells.items()} for term, cells in terms.items()}


def named_cells(terms: dict[str, Figured], prefix: str = "") -> list[tuple[str, Cell]]:
    """For the marks. "TERM test" is for a term that has an estimate, but no test or interval."""
    named = [(prefix + term, cells.get("estimate", cells["statistic"])) for term, cells in terms.items()]
    return named + [
        (f"{prefix}{term} test", cells["statistic"])
        for term, cells in terms.items()
        if isinstance(cells["statistic"], Withheld) and value_of(cells.get("estimate")) is not None
    ]


def term_grid(
    terms: dict[str, Figured], confidence: float, ratio: str | None, title: str = "", **more: Any
) -> Grid:
    keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["ci_low", "ci_high"]
    rows = [
        [term, c["estimate"], c["std_error"], *(c[key] for key in keys), p_value(c["p_value"])]
        for term, c in terms.items()
    ]
    heads, level = (
        ["term", "estimate", "std error", *([ratio.replace("_", " ")] if ratio else [])],
        f"{confidence * 100:g}%",
    )
    return Grid([*heads, f"{level} low", f"{level} high", "p"], rows, title, **more)


def test_grid(tests: dict[str, Figured], statistic: str, title: str) -> Grid:
    rows = [[name, c["statistic"], c["df"], p_value(c["p_value"])] for name, c in tests.items()]
    return Grid(["term", statistic, "df", "p"], rows, title)


def forest(terms: dict[str, Figured], confidence: float, ratio: str | None) -> dict[str, str]:
    keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["estimate", "ci_low", "ci_high"]
    grid = Grid(["term", *keys], [[term, *map(cells.get, keys)] for term, cells in terms.items()])
    title = f"{keys[0].replace('_', ' ').capitalize()} with its {confidence * 100:g}% interval"
    title = (
        title if any(cells["ci_low"] is not None for cells in terms.values()) else title.partition(" with")[0]
    )
    return {title: plots.forest(grid, ratios=bool(ratio))} if terms else {}


class Regression(Trained):
    """`fit["age"]["estimate"]` is a figure.

    `withheld` and `rounded` name terms and the model's own figures.
    """

    def __init__(self, answer: Answered[Fitted], request: ModelRequest[Any, Any]) -> None:
        reply = self._reply = answer.reply
        self._request = request
        self.parties, self.family, self.link = answer.parties, request.used_family, request.used_link
        self.outcome, self.reference, self.iterations = reply.outcome, reply.reference, reply.iterations
        self.confidence, (rows, incomplete) = request.confidence, reply.rows.cells(int)
        own = {kind: cells[""] for kind, _ in reply.scalars if "" in (cells := reply.scalar(kind))}
        own.pop("weighed", None)
        parameters, likelihood = reply.parameters, own.get("log_likelihood")
        df, extra = (
            value_of(reply.residual_df) or 0,
            len(reply.scalar("variance")) + len(reply.scalar("covariance")) + ("theta" in own),
        )
        self._own: Figured = {
            "rows": rows,
            "incomplete": incomplete,
            "df_residual": reply.residual_df,
            **own,
        }
        self._own["aic"] = following(
            value_of(likelihood) and 2 * (parameters + extra - value_of(likelihood)), likelihood
        )
        self._own |= sizes_of(reply.rows, reply.people)
        self._own |= {
            key: following(int(value_of(own[key]) or 0), own[key])
            for key in ("groups", "events")
            if key in own
        }
        self.rows, self.incomplete, self.df_residual, self.aic = (
            value_of(self._own[key]) for key in ("rows", "incomplete", "df_residual", "aic")
        )
        self.deviance, self.null_deviance, self.log_likelihood = (
            value_of(own.get(key)) for key in ("deviance", "null_deviance", "log_likelihood")
        )
        self.dispersion, self.theta, self.groups, self.events = (
            value_of(self._own.get(key)) for key in ("dispersion", "theta", "groups", "events")
        )
        self.people = value_of(self._own.get("people", rows))

        by_t = self.family in WITH_DISPERSION and not (
            request.robust or request.cluster or request.model.random
        )
        self._statistic = "F" if by_t or reply.scalar("df of test") else "chi-square"
        ratios = {"coefficient": request.ratio, "contrast": request.ratio, "ratio": "ratio"}
        self._parts = {
            kind: reply.figures(kind, self.confidence, df if by_t else np.inf, ratios.get(kind))
            for kind in ("coefficient", *_TITLES)
        }
        self._terms, self._tests = self._parts.pop("coefficient"), reply.tests(df if by_t else np.inf)
        if getattr(request, "penalty", 0):  # its errors and its number of parameters mean little
            for cells in (*self._terms.values(), *self._parts["contrast"].values()):
                cells |= dict.fromkeys(cells.keys() - {"estimate", request.ratio})
            self._own["aic"] = self.aic = None
        self._ratios, self._variances = ratios, reply.scalar("variance") | reply.scalar("covariance")
        self.coefficients, self.tests = plain_values(self._terms), plain_values(self._tests)
        self.contrasts = plain_values(self._parts["contrast"])
        self.adjusted = {
            f"{kind}s": plain_values(self._parts[kind])
            for kind in ("mean", "difference", "ratio")
            if self._parts[kind]
        }
        self.variances = {name: value_of(cell) for name, cell in self._variances.items()}
        self.knots = {name: [*map(value_of, knots.cells())] for name, knots in reply.knots.items()}
        named = [*named_cells(self._terms), *self._own.items(), *named_cells(self._tests, "test of ")]
        named += [cell for kind, terms in self._parts.items() for cell in named_cells(terms, f"{kind} ")]
        named += [(f"variance {name}", cell) for name, cell in self._variances.items()]
        marks = marks_of(
            named + [(f"knots of {n}", cell) for n, knots in reply.knots.items() for cell in knots.cells()]
        )
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def __getitem__(self, term: str) -> dict[str, Any]:
        return self.coefficients[term]

    @property
    def exact(self) -> bool:
        """Whether it predicts what the pooled table's model would."""
        return bool(self._reply.estimates[0].exact.all()) and not self._reply.provenance.from_rounded

    def expression(self, what: str = "mean") -> str:
        """SQL for the fitted mean or, from a model of the treatment, for an `inverse` or `overlap` weight."""
        if what != "mean" and (what not in ("inverse", "overlap") or self.family != "binomial"):
            raise UsageError(
                "a weight is inverse or overlap, and comes from a binomial model of the treatment"
            )
        if self.family == "cox":
            raise UsageError("a Cox model has no baseline hazard to predict with")
        return predictions.expression(self._reply, self._request, what)

    @property
    def scorer(self) -> Scorer:
        return predictions.sql_scorer(
            self.expression(), self._request.model.outcome, self.family == "binomial"
        )

    def drawings(self) -> dict[str, str]:
        terms = {term: cells for term, cells in self._terms.items() if term != "intercept"}
        return forest(terms, self.confidence, self._request.ratio)

    def _figures(self) -> dict[str, Any]:
        names = (
            "parties",
            "family",
            "link",
            "outcome",
            "reference",
            "confidence",
            "iterations",
            "coefficients",
        )
        more = [
            name for name in ("tests", "contrasts", "adjusted", "variances", "knots") if getattr(self, name)
        ]
        return {name: getattr(self, name) for name in (*self._own, *names, *more, "withheld", "rounded")}

    def _lines(self) -> dict[str, Figured]:
        """Each term, and then each figure that follows from them."""
        rows = self._terms | {
            f"{kind} {n}": c for kind, terms in self._parts.items() for n, c in terms.items()
        }
        rows |= {f"test of {name}": cells for name, cells in self._tests.items()}
        return rows | {f"variance {name}": {"estimate": cell} for name, cell in self._variances.items()}

    def _flat_grid(self) -> Grid:
        rows = self._lines()
        keys = [*dict.fromkeys(key for cells in rows.values() for key in cells)]
        return Grid(["term", *keys], [[term, *map(cells.get, keys)] for term, cells in rows.items()])

    def _notes(self) -> list[str]:
        request, notes = self._request, list[str]()
        own = {
            key: text_of(cell, "," if isinstance(value_of(cell), int) else "")
            for key, cell in self._own.items()
        }
        if request.imputations:
            notes.append(f"Combined from {request.imputations} imputations by Rubin's rules.")
        elif "groups" in own and request.model.random:
            notes.append(
                f"Groups: {own['groups']}. Log-likelihood {own['log_likelihood']}; AIC {own['aic']}."
            )
        elif "events" in own:
            notes.append(
                f"Events: {own['events']}. Log-likelihood {own['log_likelihood']}; AIC {own['aic']}."
            )
        elif "deviance" in own:
            notes.append(
                f"Deviance {own['deviance']} on {own['df_residual']} degrees of freedom "
                f"(null {own['null_deviance']}); AIC {own['aic']}."
            )
        notes += [f"{key.capitalize()} {own[key]}." for key in ("dispersion", "theta") if key in own]
        if self.reference:
            levels = (f"{name}[{written(label)}]" for name, label in self.reference.items())
            notes.append(f"Reference levels: {', '.join(levels)}.")
        notes += [
            f"Knots of {name}: {', '.join(map(text_of, knots.cells()))}."
            for name, knots in self._reply.knots.items()
        ]
        if penalty := getattr(request, "penalty", 0):
            notes.append(f"Penalty {penalty:g}, with an L1 ratio of {vars(request)['l1_ratio']:g}.")
        if request.robust or request.cluster:
            notes.append(
                f"Robust standard errors{f', for clusters by {request.cluster}' * bool(request.cluster)}."
            )
        if self.people != self.rows and not request.cluster and not request.model.random:
            notes.append("Some people have several rows, which the standard errors take as independent.")
        if self.deviance == 0:
            notes.append("The fit is perfect, so there is nothing to test.")
        if self.incomplete != 0:
            notes.append(f"Incomplete rows left out: {own['incomplete']}.")
        return notes

    def _grids(self) -> list[Grid]:
        request = self._request
        link = f" ({self.link} link)" * bool(request.link)
        kind = f"{self.family.replace('cox', 'Cox')}{link} {'mixed ' * bool(request.model.random)}model"
        title = f"{kind} of {self.outcome}: {rows_from(self._own, self.parties)}"
        grids = [
            term_grid(
                self._terms, self.confidence, request.ratio, title, notes=self._notes(), beside=self._own
            )
        ]
        grids += [
            term_grid(terms, self.confidence, self._ratios.get(kind), _TITLES[kind])
            for kind, terms in self._parts.items()
            if terms
        ]
        if self._variances:
            grids.append(
                Grid(["random effect", "variance or covariance"], [*map(list, self._variances.items())])
            )
        if self._tests:
            grids.append(test_grid(self._tests, self._statistic, "Tests of whole terms"))
        return grids


def scorer_of_fit(reply: Fitted, request: ModelRequest[Any, Any]) -> Scorer | None:
    try:
        sql = predictions.expression(reply, request, "mean")
    except PolicyError, UsageError:
        return None
    return predictions.sql_scorer(sql, request.model.outcome, request.family == "binomial")
