from dataclasses import replace

import numpy as np

from unpooled.analyses.models import Fitted
from unpooled.analyses.subgroups import SubgroupFits, Subgroups
from unpooled.protocol.errors import UsageError
from unpooled.protocol.formulas import Formula, Predictor
from unpooled.protocol.requests import held_terms
from unpooled.protocol.terms import Term
from unpooled_worker.findings import Release
from unpooled_worker.models.estimation import Sought, estimated, treatment_of
from unpooled_worker.models.model import PooledModel
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.table import Table


def _within(formula: Formula, by: Term) -> tuple[Formula, int]:
    """With an effect of the treatment for each level of that variable, in place of the one for all."""
    names = [name_key(variable.term.column) for variable in formula.variables]
    if (place := [*names, key := name_key(by.column)].index(key)) == 0:
        raise UsageError(f"by: {by.column!r} is the treatment")
    # A variable that the model adjusts for becomes the subgroups', unless those are coarser.
    place = place if by.is_plain else len(names)
    variables = (*formula.variables[:place], Predictor(by, categorical=True), *formula.variables[place + 1 :])
    terms = sorted([*dict.fromkeys([(place,), *formula.terms[1:]])], key=len)
    return replace(formula, variables=variables, terms=(*terms, (0, place))), place


def _effects(request: Subgroups, by: Term, table: Table, release: Release) -> tuple[str, Fitted]:
    formula, place = _within(request.model, by)
    if (model := PooledModel(request, formula, table, release)).too_few:
        return by.title(by.column), model.nothing([("effect", "all")])
    design, coding = model.design, model.design.codings[place]
    own = np.flatnonzero(design.having(0)).tolist()
    levels = {coding.label(design.parts[at][1].code): at for at in own}
    asked = Sought(
        {("effect", name): np.eye(design.width)[at] for name, at in levels.items()},
        {"interaction": own},
        alike=True,
        counts={name: (int(coding.rows[design.parts[at][1].code]), at) for name, at in levels.items()},
        scalars=False,
    )
    return design.title(place), estimated(model, asked)


def compute(request: Subgroups, table: Table, release: Release) -> SubgroupFits:
    if (model := PooledModel(request, request.model, table, release)).too_few:
        return SubgroupFits(fits={"": model.nothing([("effect", model.variables.predictors[0].name)])})
    at = treatment_of(model.design)
    overall = estimated(
        model, Sought({("effect", model.design.names[at]): np.eye(model.design.width)[at]}, scalars=False)
    )
    return SubgroupFits(
        fits={"": overall} | dict(_effects(request, by, table, release) for by in held_terms(request.by))
    )
