"""A study as a party's data officer or committee reads it."""

import difflib
from collections.abc import Iterator

from unpooled.protocol.errors import DataError
from unpooled.protocol.terms import PARTY
from unpooled.render.document import Alert, Beside, Block, Document
from unpooled.study import wording
from unpooled.study.plan import FLOW, StudyPlan
from unpooled_worker.disclosure.state import PartyState

from .frozen import inherited
from .store import KeptStudy, StudyStore

_WAIVERS = {
    "rounding": "Each figure that rests on enough people is exact, even if a withheld figure, or one "
    "person's value, can then be worked out from it and others.",
    "pooled_values": "The parties see pooled counts and sums at each distinct value or time. Those can "
    "describe one person, though they do not say which party that person is from. The analyst does not "
    "get them.",
}
_UNSEEN = (
    "The rules cannot see a difference of three or more groups, or every way to derive a column. "
    "Look for analyses that differ little, and for a condition that picks out a person."
)


def _waivers(plan: StudyPlan) -> list[Block]:
    alerts: list[Block] = [
        Alert(f"The analysis {name} waives {waiver}. {_WAIVERS[waiver]}")
        for name, analysis in plan.analyses.items()
        for waiver in analysis.request.waive
    ]
    return alerts or ["None. Every figure goes through the parties' rules."]


def _changes(store: StudyStore, study: KeptStudy) -> Iterator[Block]:
    if not (earlier := store.get(study.received.amends)):
        yield f"It amends study {study.received.amends}, which this party does not have."
        return
    try:
        data = "It uses the data that was frozen then." * bool(inherited(store, study))
    except DataError as error:
        data = f"It cannot run: {error}."
    words = [f"It amends study {earlier.id}, which is {earlier.standing().state} here. {data}"]
    if earlier.proposal.parties != study.proposal.parties:
        words.append(f"The parties were {', '.join(earlier.proposal.parties)}.")
    before, now = (each.proposal.text.split("\n") for each in (earlier, study))
    lines = [*difflib.unified_diff(before, now, lineterm="", n=2)][2:]
    yield Beside(
        "The study file", [*words, "Lines with + are new, and lines with - are gone."], "\n".join(lines)
    )


def _columns(study: KeptStudy) -> Iterator[Block]:
    plan = study.plan
    names = [*wording.named_columns(plan)]
    yield f"Datasets: {', '.join(plan.datasets)}."
    yield f"Columns that it names or makes: {', '.join(names) or 'none'}."
    if every := wording.uses_every_column(plan):
        yield Alert(f"These may use every column that the policy leaves open: {', '.join(every)}.")
    for dataset, ids in study.received.repeated_ids.items():
        for column in ids[:3]:
            yield Alert(
                f"In {dataset}, {column} looks like an id that several rows share, but the rules count each "
                "row as a person. Before you approve, state `person` in the source's TOML file."
            )
    yield from wording.expectations(plan)


def _analyses(study: KeptStudy, analyst: str) -> Iterator[Block]:
    plan = study.plan
    for name, analysis in plan.analyses.items():
        request = analysis.request
        words = [wording.analysis_words(plan, name), f"To {analyst}: {request.lets_out}"]
        if PARTY in (*request.named_columns, *(term.column for term in wording.terms_of(request))):
            words.append("It tells the parties apart, so some figures are this party's own.")
        if request.kind == "boost":
            words.append(
                "To the other parties: pooled sums for each bin of each column in each tree's nodes."
            )
        if vars(request).get("gain"):
            words.append(
                "To this party alone, in its audit log: how the model does beside one of its own rows."
            )
        if name.startswith(FLOW):
            yield Beside(f"The flow of {analysis.table}", words[1:], "(every table has one)")
        else:
            yield Beside(f"Analysis {name}", words, wording.keys_of(study.proposal.text, name))
    yield (
        "The parties see pooled sums and counts before the rules apply. With few parties, or one much larger "
        "than the rest, those tell of each other's rows. The tracker reads none of it."
    )
    yield _UNSEEN


def reviewed(study: KeptStudy, state: PartyState, party: str) -> Document:
    plan, proposal, standing = study.plan, study.proposal, study.standing()
    analyst = proposal.analyst or "an analyst without a certificate"
    opening: list[Block] = [
        f"Study {study.id}, proposed by {analyst} on {study.received.time:%Y-%m-%d}.",
        f"Parties: {', '.join(proposal.parties)}.",
        f"At {party} it is {standing.state}{standing.until and f', until {standing.until}'}.",
        f"Its purpose, in the analyst's words: {plan.heading.purpose}",
    ]
    sections = [("Waivers", _waivers(plan))]
    if study.received.amends:
        sections.append(("What has changed", [*_changes(StudyStore(state), study)]))
    tables = [block for name in plan.tables for block in wording.table_blocks(plan, name)]
    answering: list[Block] = [
        "An approval is for this text, this analyst and these parties alone. The study runs once, on a "
        f"frozen copy of the data. Its digest is {proposal.digest}.",
        f"Run unpooled approve {study.id}, or unpooled decline {study.id} REASON.",
    ]
    sections += [
        ("Data", [*_columns(study)]),
        ("Tables", tables or ["It uses the datasets as they are."]),
        ("Analyses, and what they let out", [*_analyses(study, analyst)]),
        ("To answer", answering),
    ]
    return Document(f"Review: {plan.heading.title}", opening, sections)
