from dataclasses import replace

import numpy as np

from unpooled.analyses.cox import Cox
from unpooled.analyses.models import Fitted
from unpooled_worker.findings import Release
from unpooled_worker.models.estimation import coefficients_asked, estimated
from unpooled_worker.models.model import PooledModel
from unpooled_worker.tables.table import Table


def compute(request: Cox, table: Table, release: Release) -> Fitted:
    if (model := PooledModel(request, request.model, table, release)).too_few:
        return model.nothing()
    hidden = np.zeros(model.design.width, np.bool_)
    asked = coefficients_asked(model.design, hidden, request.contrasts, bool(request.test))
    return estimated(model, replace(asked, by_likelihood=request.test == "lr", efron=request.ties == "efron"))
