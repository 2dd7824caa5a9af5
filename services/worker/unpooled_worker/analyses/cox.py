from dataclasses import replace
from functools import cached_property

import numpy as np

from unpooled.analyses.cox import Cox
from unpooled.analyses.curves import Curve, thinned
from unpooled.analyses.models import Fitted
from unpooled_worker.arrays import Floats
from unpooled_worker.findings import Release
from unpooled_worker.models.cox import PartialLikelihood
from unpooled_worker.models.estimation import TEST_ERROR, coefficients_asked, estimated
from unpooled_worker.models.fit import Fit
from unpooled_worker.models.life_tables import LifeTable, Subjects
from unpooled_worker.models.margins import with_levels
from unpooled_worker.models.model import Figure, PooledModel
from unpooled_worker.models.timeline import Timeline
from unpooled_worker.tables.table import Table
lazy from unpooled_worker.models.adjusted_curves import adjusted_curve
lazy from unpooled_worker.models.concordance import concordance
lazy from unpooled_worker.models.proportional_hazards import proportional_hazards

_MAX_POINTS = 100
_ONE_STEP = "too few people have the event to tell early from late; waive pooled_values"
_HAZARDS, _CURVE = "proportional hazards", "curve"


class _Further:
    """What is asked of a Cox model besides its terms."""

    def __init__(self, request: Cox, model: PooledModel, standardised: int | None) -> None:
        self._request, self._model, self._standardised = request, model, standardised
        self._times = np.zeros(0)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._model.rows, self._model.variables.outcome, self._model.variables.times)

    def _subjects(self, likelihood: PartialLikelihood) -> Subjects:
        rows, event = likelihood.rows, likelihood.rows.spells.event.astype(np.int64)
        return Subjects(0 * event, 0 * event, rows.times[0], rows.times[1], event).take(rows.weights > 0)

    def _life_table(self, likelihood: PartialLikelihood) -> LifeTable:
        return self._timeline.life_table(self._subjects(likelihood))

    def _hazards(self, likelihood: PartialLikelihood) -> list[Figure]:
        design, table, times = likelihood.design, self._life_table(likelihood), likelihood.rows.sets.times
        known, curve = table.sets.times[:-1].clip(0), table.curves[0, 0, :-1]
        if self._timeline.stepped:  # a step's events lie around its slot
            used = table.counts.events[0, :-1] > 0
            scale = np.interp(times, [0, *known[used]], [1, *(curve + np.roll(curve, 1))[used] / 2])
        else:
            scale = np.append(1, curve)[known.searchsorted(times)]
        free = likelihood.fitted.free
        terms = {
            ":".join(map(design.title, term)): (design.terms[:-1] == place) & free
            for place, term in enumerate(design.formula.terms)
        } | {"GLOBAL": free}
        found = proportional_hazards(likelihood, 1 - scale, terms)
        return [
            Figure(_HAZARDS, name, found[name], TEST_ERROR, its, df=int(its.sum()))
            for name, its in terms.items()
        ]

    def _curve_times(self, likelihood: PartialLikelihood) -> Floats:
        if self._timeline.least > 1:
            return np.union1d(0, thinned(self._timeline.steps(self._subjects(likelihood)).ends, _MAX_POINTS))
        table, asked = self._life_table(likelihood), np.array(self._request.at, float)
        times, last = table.sets.times[table.counts.events[0] > 0], table.sets.times[-2]
        return np.union1d(thinned(times, _MAX_POINTS), [*asked[asked <= last], last])

    def _curves(self, likelihood: PartialLikelihood, fit: Fit, variable: int) -> list[Figure]:
        design, self._times, figures = likelihood.design, self._curve_times(likelihood), []
        coding = design.codings[variable]
        for code in coding.present:
            (values, errors), events = adjusted_curve(likelihood, fit, variable, code, self._times)
            few, share = 1 if events < self._timeline.least else None, 2 / max(events, 1) ** 0.5
            own, name = design.standing_for(variable, code), coding.label(code)
            both = zip([*values, *errors], [*errors, *errors / 4], strict=True)
            figures += [
                Figure(_CURVE, name, value, error, own, few, move=error * share) for value, error in both
            ]
        return figures

    @np.errstate(all="ignore")
    def figures(self, likelihood: PartialLikelihood, fit: Fit) -> list[Figure]:
        figures = self._hazards(likelihood) if self._request.proportional_hazards else []
        if self._request.concordance:
            value, error = concordance(likelihood)
            figures += [
                Figure("concordance", "estimate", value, error),
                Figure("concordance", "std_error", error, error / 4),
            ]
        return figures + (
            [] if self._standardised is None else self._curves(likelihood, fit, self._standardised)
        )

    def reply(self, fitted: Fitted, release: Release) -> Fitted:
        """With the curves taken out of the scalars."""
        limits, values = self._model.table.limits, fitted.values
        kinds, names = np.array(fitted.scalars).T
        inexact = (kinds == _HAZARDS) & (limits.step_people > 1) | (kinds == _CURVE) & (limits.min_people > 1)
        values = values.round(inexact, values.values)
        values, curves = values.withhold(inexact & np.isnan(values.values), _ONE_STEP), {}
        for name in dict.fromkeys(names[kinds == _CURVE].tolist()):
            own = values[(kinds == _CURVE) & (names == name)].reshape(2, -1)
            own = own[[0, 0, 1]].following([np.nan * self._times, *own.values])  # nobody is counted at risk
            curves[name] = Curve(times=release.within_limits(self._times), figures=own)
        scalars = [scalar for scalar in fitted.scalars if scalar[0] != _CURVE]
        changes = {"scalars": scalars, "values": values[kinds != _CURVE], "curves": curves}
        return fitted.model_copy(update=changes | {"stepped": limits.min_people > 1})


def compute(request: Cox, table: Table, release: Release) -> Fitted:
    formula, standardised = with_levels(request.model, request.standardise)
    if (model := PooledModel(request, formula, table, release)).too_few:
        return model.nothing()
    hidden, further = np.zeros(model.design.width, np.bool_), _Further(request, model, standardised)
    asked = coefficients_asked(model.design, hidden, request.contrasts, bool(request.test))
    asked = replace(
        asked, by_likelihood=request.test == "lr", efron=request.ties == "efron", further=further.figures
    )
    return further.reply(estimated(model, asked), release)
