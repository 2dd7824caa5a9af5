from dataclasses import replace

import numpy as np

from unpooled.analyses.mixed import Mixed
from unpooled.analyses.models import Fitted
from unpooled_worker.findings import Release
from unpooled_worker.models.cross_products import CrossProducts
from unpooled_worker.models.design import Design
from unpooled_worker.models.estimation import coefficients_asked, estimated
from unpooled_worker.models.fit import Fit
from unpooled_worker.models.linear_mixed import linear_mixed
from unpooled_worker.models.model import PooledModel
from unpooled_worker.models.quadrature import by_quadrature
from unpooled_worker.tables.table import Table


def compute(request: Mixed, table: Table, release: Release) -> Fitted:
    if (model := PooledModel(request, request.model, table, release)).too_few:
        return model.nothing()

    def refit(design: Design, products: CrossProducts, start: Fit) -> Fit:
        assert model.clusters
        if request.family == "gaussian":
            return linear_mixed(
                design, products, start, model.clusters, request.method == "reml", request.max_iterations
            )
        return by_quadrature(design, products, start, model.clusters, request.points, request.max_iterations)

    asked = coefficients_asked(
        model.design, np.zeros(model.design.width, np.bool_), request.contrasts, bool(request.test)
    )
    return estimated(model, replace(asked, refit=refit))
