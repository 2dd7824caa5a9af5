"""`unpooled study ...` and `unpooled verify`: the analyst's commands."""

import json
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from unpooled.cli.flags import flag, with_flags, with_settings
from unpooled.protocol.errors import SettingsError, UnpooledError
from unpooled.render.grid import plain
from unpooled.render.terminal import printable
from unpooled.runtime import run as run_loop
from unpooled.settings import ClientSettings
lazy from unpooled.cli.asking import progress_bar, served_tables
lazy from unpooled.client.federation import connect
lazy from unpooled.client.local import local
lazy from unpooled.client.studies import Studies
lazy from unpooled.security.certificates import fingerprint
lazy from unpooled.study import results as folders
lazy from unpooled.study.file import Study
lazy from unpooled.study.plan import StudyPlan

study = App(name="study", help="Rehearse, propose, run and close a study that the parties approve.")
As = Annotated[Literal["table", "json"], Parameter(help="How to print the result.")]
File = Annotated[Path, Parameter(help="The study file.")]
Known = Annotated[str, Parameter(help="The study's file, or its id.")]
Out = Annotated[Path | None, Parameter(help="A folder for the results: JSON, CSV, figures and the report.")]
_OWN = "With your own files in place of a running federation"
_own_files = with_flags(
    flag("table", list[str], "NAME=FILE,FILE,...: a dataset, with a file for each party.", _OWN),
    flag("person", str, "The column with each person's id.", _OWN),
    flag("policy", str, "open unless set, strict, or a TOML file.", _OWN),
)


def _ask[T](
    options: dict[str, Any], question: Callable[[Studies], Awaitable[T]], file: Path | None = None
) -> T:
    given = {name: value for name, value in options.items() if value is not None}
    served = served_tables(given.pop("table", []))
    parties = StudyPlan.leniently(Study.load(file)).heading.parties if served and file else None

    async def main(progress: Any) -> T:
        opened = (
            local(served, parties=parties, progress=progress, **given)
            if served
            else connect(progress=progress, **given)
        )
        async with opened as federation:
            return await question(federation.studies)

    with progress_bar() as progress:
        return run_loop(main(progress))


def _show(result: Any, format: str) -> None:
    print(json.dumps(plain(result.to_dict())) if format == "json" else repr(result))


def _finish(results: folders.StudyResults, out: Path | None, format: str) -> None:
    if out:
        results.save(out)
    _show(results, format)
    sys.stdout.flush()
    if out:
        print(printable(f"The report is {out / 'report.html'}"), file=sys.stderr)
    if failed := results.failures:
        raise UnpooledError(
            f"{len(failed)} of the analyses failed: " + "; ".join(f"{n}: {why}" for n, why in failed.items())
        )


@study.command
@_own_files
@with_settings(ClientSettings)
def rehearse(file: File, /, *, out: Out = None, format: As = "table", **settings: Any) -> None:
    """Run a study on dummy data that is made from the overview, and list every fault that it has."""
    if out:
        folders.check_writable(out)
    _finish(_ask(settings, lambda studies: studies.rehearse(file), file), out, format)


@study.command
@with_settings(ClientSettings)
def propose(file: File, /, *, format: As = "table", **settings: Any) -> None:
    """Send a study to its parties, and print its id."""
    found = _ask(settings, lambda studies: studies.propose(file))
    if format == "json":
        return _show(found, format)
    print(found.id)
    print(f"{found!r}\n\nEach party reads it with: unpooled review {found.id}", file=sys.stderr)


@study.command
@with_settings(ClientSettings)
def status(known: Known, /, *, format: As = "table", **settings: Any) -> None:
    """Show which parties have approved a study, and which have yet to answer."""
    _show(_ask(settings, lambda studies: studies.status(known)), format)


@study.command
@_own_files
@with_settings(ClientSettings)
def run(known: Known, /, *, out: Out = None, format: As = "table", **settings: Any) -> None:
    """Run a study that every party has approved. Asking again gives the same answers."""
    if out:
        folders.check_writable(out)
    _finish(_ask(settings, lambda studies: studies.run(known), Path(known)), out, format)


@study.command
@with_settings(ClientSettings)
def close(known: Known, /, *, format: As = "table", **settings: Any) -> None:
    """End a study. Each party deletes its frozen copy of the data."""
    _show(_ask(settings, lambda studies: studies.close(known)), format)


def verify(
    folder: Path,
    /,
    *,
    authority: Annotated[Path | None, Parameter(env_var="FEDERATED_SERVER_CERT_PATH")] = None,
) -> None:
    """Check that a folder of results is what the parties signed.

    Parameters
    ----------
    folder
        As `unpooled study run --out` wrote it.
    authority
        The certificate of the federation's authority. Without it, compare the fingerprint that is printed.
    """
    if authority and not os.path.isfile(authority):
        raise SettingsError(f"--authority: there is no file {authority}")
    results, trust = folders.verify(folder, authority.read_bytes() if authority else None)
    signed = f"{len(results.record.answers)} answers of study {results.id}"
    if not trust:
        print(
            f"The files agree with the {signed}. Nobody has signed those, since it ran without certificates."
        )
    else:
        print(printable(f"Every file follows from the {signed}, which {', '.join(results.parties)} signed."))
        if not authority:
            print(
                "That holds if this is the fingerprint of their authority:",
                *(fingerprint(root.public_key()) for root in trust.authorities),
                sep="\n",
            )
    if results.failures:
        print(
            printable(
                f"It has no answer for {', '.join(results.failures)}. The reasons given are not signed."
            )
        )
