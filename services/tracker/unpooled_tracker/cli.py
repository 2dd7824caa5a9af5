from typing import Any

from unpooled.cli.flags import with_settings
from unpooled_tracker.settings import TrackerSettings


@with_settings(TrackerSettings)
def tracker(**settings: Any) -> None:
    """Run the tracker: the one open port of a federation."""
    from unpooled_tracker.server import serve

    serve(TrackerSettings.load(**settings))
