"""`unpooled doctor`: why a party or an analyst cannot work, and how to fix it."""

import sys
import textwrap
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.flags import with_settings
from unpooled.render.terminal import printable
from unpooled.settings import RankSettings
lazy from unpooled.client.diagnosis import examine
lazy from unpooled.runtime import run


@with_settings(RankSettings)
def doctor(
    *,
    data: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    split: str | None = None,
    party: str | None = None,
    **settings: Any,
) -> None:
    """Try each step from the settings to the data, and say how to fix the first that fails.

    Parameters
    ----------
    data
        NAME=PATH, as the party's worker is given it; may be repeated.
    split
        How the datasets are split: rows, columns or blocks.
    party
        The party's name, as its worker is given it.
    """

    def say(start: str, text: str) -> None:
        lines = textwrap.wrap(printable(text), 62, break_long_words=False, break_on_hyphens=False)
        print(start.ljust(18) + ("\n" + 18 * " ").join(lines), flush=True)

    async def report() -> bool:
        healthy = True
        async for finding in examine(**settings, party=party, split=split, data=data):
            say(f"{finding.verdict:6}{finding.step}", finding.text)
            if finding.verdict == "FAIL":
                say("      to fix ", finding.fix)
                healthy = False
        return healthy

    if not run(report()):
        sys.exit(1)
