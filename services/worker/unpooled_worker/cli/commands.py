import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.flags import with_settings
from unpooled.protocol.errors import SettingsError
from unpooled.protocol.spellings import names
from unpooled_worker.service.settings import WorkerSettings
lazy from unpooled_worker import precompile
lazy from unpooled_worker.disclosure.state import PartyState
lazy from unpooled_worker.service.audit import AuditLog
lazy from unpooled_worker.service.worker import serve

from .whose import AuditPath, Party, log_and_party


@with_settings(WorkerSettings)
def worker(*, data: Annotated[list[str] | None, Parameter(negative=())] = None, **settings: Any) -> None:
    """Run a party's worker beside its files. It dials the tracker, and opens no port.

    Parameters
    ----------
    data
        NAME=PATH: serve a file, a folder, a glob or a TOML file as that dataset. Repeat it for more.
    """
    loaded = WorkerSettings.load(data=data, **settings)
    if not os.environ.get("NUMBA_CACHE_DIR") and not os.access(Path(__file__).parents[1], os.W_OK):
        # numba would turn to the home folder, which a service may not have.
        os.environ["NUMBA_CACHE_DIR"] = str(loaded.cache_dir.expanduser() / "kernels")

    with precompile.behind():
        serve(loaded)


def renew(dataset: str, /, *, parties: str = "", party: Party = None, audit_path: AuditPath = None) -> None:
    """Agree that a dataset's overview is made anew. That happens at the next request, once every party has.

    Parameters
    ----------
    dataset
        Its name in FEDERATED_DATA.
    parties
        If it is to be of only some of the members: their names, with commas between them.
    """
    log, party = log_and_party(audit_path, party)
    if dataset not in (served := PartyState.served(log)[party]):
        raise SettingsError(f"{party} serves no dataset {dataset!r}, only {', '.join(served)}")
    AuditLog(log).write(
        "consent", party=party, dataset=dataset, parties=(roster := names(parties) if parties else [])
    )
    PartyState(log, party).consent(dataset, roster)
    print(f"{party} agrees to one new overview of {dataset}, within 7 days.")
