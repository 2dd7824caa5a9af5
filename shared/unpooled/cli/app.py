"""The `unpooled` command. Each subcommand is imported only when it is needed."""

import gc
import os
import pkgutil
import sys
lazy from importlib.metadata import entry_points

lazy from cyclopts import App

lazy from unpooled.cli.analyses import METHODS
lazy from unpooled.client import early
lazy from unpooled.protocol.errors import DataError, UnpooledError
lazy from unpooled.runtime import VERSION

_OWN_COMMANDS = {
    "demo": "unpooled.cli.demo:demo",
    "study": "unpooled.cli.study:study",
    "verify": "unpooled.cli.study:verify",
    "status": "unpooled.cli.status:status",
    "doctor": "unpooled.cli.doctor:doctor",
    "certs": "unpooled.cli.certs:certs",
}


def main() -> None:
    gc.set_threshold(20_000)  # imports leave no garbage, and would be searched for it hundreds of times
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # or the exit would search all that was imported for garbage


def _run() -> None:
    os.environ |= early.LIBRARY_SETTINGS | os.environ  # before those libraries load
    commands = _OWN_COMMANDS | {point.name: point.value for point in entry_points(group="unpooled.commands")}
    if commands.keys().isdisjoint(sys.argv[1:2]) and any(map(os.path.exists, sys.argv[2:])):
        early.start(sys.argv[1])  # it is likely an analysis of files
    app = App(name="unpooled", help="Pooled answers from unpooled data.", version=VERSION)
    if commands.keys().isdisjoint(sys.argv[1:2]):
        analyses = (*METHODS, "aggregate", "boost", "report")
        commands = {name: f"unpooled.cli.analyses:{name}" for name in analyses} | commands
    listing = commands.keys().isdisjoint(sys.argv[1:2])  # only the list of commands needs them all
    for name, target in commands.items():
        app.command(pkgutil.resolve_name(target) if listing else target, name=name)
    try:
        app()
    except UnpooledError as error:
        private = f" ({error.private})" if isinstance(error, DataError) and error.private else ""
        lines = getattr(error, "lines", [f"{error}{private}"])
        sys.exit(
            "error: " + "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)
        )
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
