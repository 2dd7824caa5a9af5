"""`unpooled certs`: a federation's authority and its members' certificates."""

import json
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from unpooled.protocol.errors import UsageError
from unpooled.render.terminal import print_table, printable
from unpooled.settings import parse_address
lazy from unpooled.security import certificates, enrolment
lazy from unpooled.security.certificates import CRL, Authority, Entry, as_env, fingerprint, member_settings

certs = App(name="certs", help="Create a federation's authority; enrol, renew and revoke its members.")
Repeated = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]
Requests = Annotated[tuple[Path, ...], Parameter(negative=(), show_default=False, consume_multiple=True)]


def _report(authority: Authority, entry: Entry, out: Path) -> None:
    member, certificate = entry.member, entry.certificate
    terms = "".join(f", {host}" for host in entry.hosts) if member.rank is None else f", rank {member.rank}"
    _say(
        f"Signed {member}{terms}, until {certificate.not_valid_after_utc:%Y-%m-%d}.",
        f"Key fingerprint:       {fingerprint(certificate.public_key())}",
        f"Authority fingerprint: {fingerprint(authority.root.public_key())}",
        f"Send the files in {out} to the member, to put beside its key.",
    )


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


@certs.command(sort_key=0)
def trial(
    folder: Path,
    /,
    *,
    party: Repeated,
    analyst: Repeated = ("analyst",),
    host: Repeated = ("localhost", "127.0.0.1"),
    port: int = 9091,
) -> None:
    """Make an authority and every member's key, certificate and settings in one place.

    Parameters
    ----------
    folder
        Gets a folder for the authority and one for each member.
    party
        A party's name. Repeat it in rank order.
    analyst
        An analyst's name; may be repeated. Unless given, "analyst".
    host
        A name or IP address of the tracker; may be repeated. Unless given, localhost and 127.0.0.1.
    port
        The tracker's port.
    """
    names = certificates.trial(folder, party, analyst, host, port=port)
    _say("Each member's settings:", *(f"  {folder / name / certificates.ENV}" for name in names))


@certs.command(sort_key=1)
def init(authority: Path, /, *, name: str = "federation", days: int = 3650) -> None:
    """Create a federation's authority.

    Parameters
    ----------
    authority
        The folder for its key and its register.
    name
        The federation's name.
    days
        How long it lasts. No member's certificate outlasts it.
    """
    root = Authority.create(authority, name, days).root
    _say(
        f"Created the authority in {authority}, until {root.not_valid_after_utc:%Y-%m-%d}.",
        f"Authority fingerprint: {fingerprint(root.public_key())}",
    )


@certs.command(sort_key=2)
def request(folder: Path, /, *, name: str | None = None) -> None:
    """At a member: make its key, and a signing request to send to the authority.

    Parameters
    ----------
    folder
        The member's own folder.
    name
        The name that it asks for; unless given, the folder's.
    """
    fingerprint = certificates.request(folder, name or folder.resolve().name)
    _say(
        f"Key fingerprint: {fingerprint}",
        f"Send {folder / certificates.REQUEST} to the authority. {certificates.KEY} stays here.",
    )


@certs.command(sort_key=3)
def enrol(
    authority: Path,
    /,
    *,
    address: str,
    tracker: Path | None = None,
    party: Requests = (),
    analyst: Requests = (),
    out: Path = Path("replies"),
    days: int = 365,
) -> None:
    """At the authority: sign members' requests, and write one file to send back to each.

    Parameters
    ----------
    authority
        The authority's folder.
    address
        Where the members dial the tracker, as host:port.
    tracker
        The tracker's request.
    party
        Parties' requests. Each gets the lowest free rank.
    analyst
        Analysts' requests.
    out
        The folder for the replies.
    days
        How long the certificates last.
    """
    applicants: list[enrolment.Applicant] = [("tracker", tracker)] if tracker else []
    applicants += [("party", path) for path in party]
    applicants += [("analyst", path) for path in analyst]
    if not applicants:
        raise UsageError("name a request with --tracker, --party or --analyst")
    try:
        dialled = parse_address(address)
    except ValueError as error:
        raise UsageError(f"--address: {error}") from None
    signer = Authority(authority)
    for entry, path in enrolment.enrol(signer, applicants, dialled, out, days):
        rank = "" if entry.member.rank is None else f", rank {entry.member.rank}"
        _say(
            f"{path} is for {entry.member}{rank}, with the key {fingerprint(entry.certificate.public_key())}"
        )
    _say(
        f"Authority fingerprint: {fingerprint(signer.root.public_key())}",
        "Call each member: check its key's fingerprint and tell it the authority's. Then send its reply.",
    )


@certs.command(sort_key=4)
def accept(folder: Path, reply: Path, /, *, fingerprint: str) -> None:
    """At a member: take in the authority's reply, and write the settings.

    Parameters
    ----------
    folder
        The member's own folder, with its key.
    reply
        The file that the authority sent back.
    fingerprint
        The authority's fingerprint, as its keeper told it by another route than the file's.
    """
    member = enrolment.accept(folder, reply, fingerprint)
    _say(f"Enrolled as {member}. The settings are in {folder / certificates.ENV}.")


@certs.command(sort_key=5)
def sign(
    authority: Path,
    request: Path,
    /,
    *,
    role: Literal["tracker", "party", "analyst"],
    out: Path,
    name: str | None = None,
    rank: int | None = None,
    host: Repeated = (),
    days: int = 365,
) -> None:
    """At the authority: sign one request on terms of your choice, and write separate PEM files.

    Parameters
    ----------
    authority
        The authority's folder.
    request
        The member's request.pem.
    role
        What the member may do.
    out
        The folder for the files to send back.
    name
        The member's name; unless given, the one it asked for.
    rank
        A party's rank, from 0.
    host
        A name or IP address by which the others dial the tracker; may be repeated.
    days
        How long the certificate lasts.
    """
    signer = Authority(authority)
    _report(signer, signer.sign(request, out, role, name=name, rank=rank, hosts=host, days=days), out)


@certs.command(sort_key=6)
def env(folder: Path, /) -> None:
    """At a member: print the FEDERATED_* settings that name its files.

    Parameters
    ----------
    folder
        The member's own folder, with its key and what the authority sent back.
    """
    print(as_env(member_settings(folder)), end="")


@certs.command(sort_key=7)
def renew(
    authority: Path,
    name: str,
    /,
    *,
    out: Path,
    request: Path | None = None,
    host: Repeated = (),
    days: int = 365,
) -> None:
    """At the authority: give one member a fresh certificate. Its old one lasts until it expires.

    Parameters
    ----------
    authority
        The authority's folder.
    name
        The member's name.
    out
        The folder for the files to send back.
    request
        A request for a new key; unless given, the member keeps its key.
    host
        The tracker's names, if they change; may be repeated.
    days
        How long the certificate lasts.
    """
    signer = Authority(authority)
    _report(signer, signer.renew(name, out, request_path=request, hosts=host, days=days), out)


@certs.command(sort_key=8)
def revoke(authority: Path, name: str, /) -> None:
    """At the authority: put all of one member's certificates on the revocation list.

    Parameters
    ----------
    authority
        The authority's folder.
    name
        The member's name.
    """
    Authority(authority).revoke(name)
    _say(
        f"Revoked {name!r}. This takes effect at the tracker, and at each other member,",
        f"once {authority / CRL} is copied over its FEDERATED_CRL_PATH.",
    )


@certs.command(name="list", sort_key=9)
def members(authority: Path, /, *, format: Literal["table", "json"] = "table") -> None:
    """At the authority: list the certificates issued, oldest first.

    Parameters
    ----------
    authority
        The authority's folder.
    format
        A table for people, or JSON with serial numbers and fingerprints too.
    """
    signer = Authority(authority)
    rows = [
        {
            "name": entry.member.name,
            "role": entry.member.role,
            "rank": entry.member.rank,
            "state": entry.state(signer.now),
            "expires": f"{entry.certificate.not_valid_after_utc:%Y-%m-%d}",
            "hosts": entry.hosts,
            "serial": f"{entry.certificate.serial_number:x}",
            "fingerprint": fingerprint(entry.certificate.public_key()),
        }
        for entry in signer.entries()
    ]
    if format == "json":
        print(json.dumps(rows, indent=2))
    else:
        heads = ["name", "role", "rank", "state", "expires", "hosts"]
        print_table(heads, [[row[head] for head in heads] for row in rows])
