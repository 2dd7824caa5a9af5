"""`unpooled status`: who is connected to the tracker."""

from typing import Any, Literal

from unpooled.cli.flags import with_settings
from unpooled.render.terminal import print_table, printable
from unpooled.settings import ClientSettings
lazy from unpooled.protocol.messages import Status
lazy from unpooled.runtime import run
lazy from unpooled.transport.dial import dial
lazy from unpooled.transport.status import ask_status


@with_settings(ClientSettings)
def status(*, wait: bool = False, format: Literal["table", "json"] = "table", **settings: Any) -> None:
    """Show the parties, with their datasets, versions and round-trip times to the tracker.

    Parameters
    ----------
    wait
        Wait for the tracker and for every party, and fail if one is missing at the timeout.
    format
        A table for people, or JSON.
    """
    loaded = ClientSettings.load(**settings)
    if not wait and loaded.retry is None:
        loaded = loaded.model_copy(update={"retry": 3})

    async def ask() -> Status:
        line = await dial(loaded)
        try:
            return await ask_status(line, wait=wait, timeout=loaded.timeout)
        finally:
            line.close()

    found = run(ask())
    if format == "json":
        print(found.model_dump_json(indent=2, exclude={"kind"}))
        return
    present = f"{sum(party.connected for party in found.parties)} of {len(found.parties)} parties connected"
    print(printable(f"Tracker {found.version} at {loaded.server_address}: {present}"), end="\n\n")
    print_table(
        ["rank", "party", "state", "version", "round trip", "datasets"],
        [
            [
                party.rank,
                party.name,
                "connected" if party.connected else "absent",
                party.version,
                None if party.round_trip_ms is None else f"{party.round_trip_ms:.1f} ms",
                party.datasets,
            ]
            for party in found.parties
        ],
    )
