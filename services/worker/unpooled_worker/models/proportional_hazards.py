"""The test of proportional hazards, as R's `cox.zph` has it: a score test of each term times 1 - S(t)."""

from decimal import Decimal

import numpy as np

from unpooled_worker.arrays import Flags, Floats

from .algebra import bordered, swept
from .cox import PartialLikelihood


def proportional_hazards(
    model: PartialLikelihood, scale: Floats, terms: dict[str, Flags]
) -> dict[str, float]:
    """The roots of the statistics. `scale` has 1 - S(t) for each of the model's slots."""
    fitted = model.fitted
    first, second = (model.sums.emphasised(fitted.point.hazards, own) for own in (scale, scale * scale))
    assert first and second  # their sums are smaller than the fit's
    own, crossed, timed = (each.system[:-1, :-1] for each in (fitted.point, first, second))
    scores = np.append(fitted.point.system[:-1, -1], first.system[:-1, -1])
    system = bordered(np.block([[own, crossed], [crossed, timed]]), scores)
    floors, found = system.diagonal()[:-1] * Decimal("1e-10"), {}
    for name, tested in terms.items():
        solved, pivots = swept(system, free := np.append(fitted.free, tested), floors)
        found[name] = float(abs(solved[-1, -1] * model.weight).sqrt()) if pivots[free].all() else np.nan
    return found
