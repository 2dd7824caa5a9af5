"""Which terms are to blame when estimates grow without bound."""

from decimal import Decimal

import numpy as np

from unpooled.protocol.errors import SeparationError
from unpooled_worker.aggregates.products import Exact
from unpooled_worker.arrays import Flags, Floats

from .algebra import decimals
from .design import Design


def diverging(direction: Exact, gram: Exact, centres: Floats) -> tuple[Flags, int]:
    """The coefficients that move along it, and the one of them that moves most, but for the intercept."""
    sizes = direction**2 * gram.diagonal()
    sizes[0] = (direction[0] - direction[1:] @ decimals(centres[1 : len(direction)])) ** 2 * gram[0, 0]
    return np.asarray(sizes > sizes.max() * Decimal("1e-8")), int(np.append(0, sizes[1:]).argmax())


def separation_error(design: Design, direction: Exact, gram: Exact, centres: Floats) -> SeparationError:
    name = design.names[at := diverging(direction, gram, centres)[1]]
    if len(design.parts[at]) == 1 and (part := design.parts[at][0]).contrast:
        # Where all of a variable's terms move together, it is the reference whose rows move.
        own, coding = design.terms[:-1] == design.terms[at], design.codings[part.variable]
        reference = direction[0] - direction[own] @ decimals(centres[own])
        if abs(reference) > abs(reference + direction[at]):
            name = f"{coding.factor.title}[{coding.label(coding.base)}]"
    return SeparationError(
        f"some rows' outcome is predicted perfectly, most of all by {name!r}, so the estimates grow "
        "without bound; leave it out, merge its levels, look for an extreme value in it, or set firth"
    )
