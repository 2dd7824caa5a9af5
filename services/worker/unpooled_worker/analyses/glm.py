from dataclasses import replace

import numpy as np

from unpooled.analyses.glm import Glm
from unpooled.analyses.models import Fitted
from unpooled.protocol.errors import UsageError
from unpooled.protocol.terms import PARTY
from unpooled_worker.findings import Release
from unpooled_worker.models.estimation import coefficients_asked, estimated
from unpooled_worker.models.margins import with_levels
from unpooled_worker.models.model import PooledModel
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.table import Table


def compute(request: Glm, table: Table, release: Release) -> Fitted:
    formula, standardised = with_levels(request.model, request.standardise)
    names = [name_key(variable.term.column) for variable in formula.variables]
    if (model := PooledModel(request, formula, table, release)).too_few:
        return model.nothing()
    hidden = np.zeros(model.design.width, np.bool_)
    if request.party_terms == "hidden":
        if PARTY not in names or standardised == names.index(PARTY):
            raise UsageError("party_terms: the model has no @party to leave out")
        hidden = model.design.having(names.index(PARTY))
        hidden[0] = True  # which is the first party's
    asked = coefficients_asked(model.design, hidden, request.contrasts, bool(request.test))
    asked = replace(asked, penalty=(request.penalty, request.l1_ratio))
    return estimated(
        model,
        replace(asked, by_likelihood=request.test == "lr", standardised=standardised, firth=request.firth),
    )
