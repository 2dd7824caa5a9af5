from typing import Any

from unpooled.cli.flags import with_settings
from unpooled_tracker.settings import TrackerSettings


@with_settings(TrackerSettings)
def tracker(**settings: Any) -> None:
    """Run the tracker: the one open port of a federation."""
    from unpooled_tracker.server import serve

    serve(TrackerSettings.load(**settings))


@with_settings(TrackerSettings)
def health(**settings: Any) -> None:
    """With the tracker's own settings: exit with 0, silently, if it is serving."""
    from unpooled.runtime import run
    from unpooled_tracker.probe import probe

    run(probe(TrackerSettings.load(**settings)))
