from typing import Any

from unpooled.cli.flags import with_settings
from unpooled_tracker.settings import TrackerSettings
lazy from unpooled.runtime import run
lazy from unpooled_tracker.probe import probe
lazy from unpooled_tracker.server import serve


@with_settings(TrackerSettings)
def tracker(**settings: Any) -> None:
    """Run the tracker: the one open port of a federation."""
    serve(TrackerSettings.load(**settings))


@with_settings(TrackerSettings)
def health(**settings: Any) -> None:
    """With the tracker's own settings: exit with 0, silently, if it is serving."""
    run(probe(TrackerSettings.load(**settings | {"world_size": 1})))  # which the check has no need of
