"""Nothing of a study runs without every party's approval of exactly that study."""

import asyncio

import pytest
from study_helpers import answer, approved, kept, patients, results_of, simple, spread

import unpooled
from cluster import cluster
from unpooled import AccessError, ApprovalError, DataError, LimitError, Study, UsageError
from unpooled.protocol.messages import Ask
from unpooled.protocol.studies import Proposal
from unpooled.security.certificates import CRL, REQUEST, Authority, member_settings, request
from unpooled.transport.link import Link
from unpooled_tracker.relay import Relay
from unpooled_worker.service.gate import Gate
from unpooled_worker.studies import store

SHARDS, PARTIES = spread(patients()), ("p0", "p1", "p2")


def ask(federation, proposal, parties=None):
    """As a client might that does not look at the approvals first."""
    asked = {"study": proposal.digest, "analysis": "fit", "parties": parties or proposal.parties}
    return federation.send("glm", kind="glm", **asked)


def untouched(running):
    events = {entry["event"] for rank in range(len(running.settings)) for entry in running.audit(rank)}
    return "released" not in events and not [*running.folder.glob("*.state/*/studies/*/answers")]


def enrol(running, name, role, **terms):
    home = running.folder / "certificates" / name
    request(home, name)
    Authority(running.folder / "certificates" / "authority").sign(home / REQUEST, home, role, **terms)
    return member_settings(home)


async def test_nothing_runs_before_the_last_approval_or_for_another_text_analyst_or_roster():
    async with cluster(SHARDS, policy="strict", tls=True) as running:
        federation, study = running.federation, simple()
        proposal = (await federation.studies.propose(study)).proposal
        answer(running, proposal.id, ranks=[0, 1])
        with pytest.raises(ApprovalError, match=r"not approved by p2 \(waiting\)"):
            await federation.studies.run(study)
        with pytest.raises(ApprovalError, match="p2: it has not approved"):
            await ask(federation, proposal)
        answer(running, proposal.id, "declined", [2], reason="no consent")
        with pytest.raises(ApprovalError, match=r"p2 \(declined: no consent\)"):
            await federation.studies.run(study)
        with pytest.raises(AccessError, match="other parties"):
            await ask(federation, proposal, PARTIES[:2])
        answer(running, proposal.id, ranks=[2])
        for changes in {"text": study.text + " "}, {"parties": PARTIES[:2]}, {"analyst": "other"}:
            with pytest.raises(ApprovalError, match="no such study"):
                await ask(federation, proposal.model_copy(update=changes))
        with pytest.raises(ApprovalError, match="not received"):
            await federation.studies.run(Study.parse(study.text.replace("test", "Test")))
        async with unpooled.connect(
            server_address=running.address, **enrol(running, "other", "analyst")
        ) as other:
            with pytest.raises(ApprovalError, match="no such study"):
                await ask(other, proposal)
            with pytest.raises(UsageError, match="no connected party has"):
                await other.studies.close(proposal.id)
            with pytest.raises(AccessError, match="another analyst's"):
                await other.send("", "", kind="propose", parties=["p0"], parameters=proposal.model_dump())
        assert untouched(running) and not [*running.folder.glob("*.state/*/studies/*/data")]
        assert (await federation.studies.run(study))["fit"].rows == 900
        logged = next(entry for entry in running.audit(0) if entry["event"] == "approved")
        assert (logged["digest"], logged["analyst"], logged["parties"]) == (
            proposal.digest,
            "analyst",
            [*PARTIES],
        )


@pytest.mark.parametrize("ending", ["revoked", "expired", "closed"])
async def test_an_ended_study_gives_nothing_and_keeps_no_data(ending, monkeypatch):
    async with cluster(SHARDS, policy="strict", tls=True) as running:
        federation, asks, relay = running.federation, [], Relay._answer
        monkeypatch.setattr(Relay, "_answer", lambda *call: asks.append(call[1]) or relay(*call))
        proposal = (await results_of(running, simple())).record.proposal
        data, earlier = kept(running, 1, proposal.id).folder / "data", asks.copy()
        assert data.exists()
        if ending == "closed":
            await federation.studies.close(proposal.id)
        elif ending == "revoked":
            answer(running, proposal.id, "revoked", [1])
        else:
            answer(running, proposal.id, ranks=[1], days=1e-9)
            running.workers[1]._gate.sweep()
        assert not data.exists()
        count = sum(entry["event"] == "released" for entry in running.audit(0))
        for replayed in earlier:  # the proposal among them
            link = await federation._line.call("Ask")
            await link.send(replayed)
            await asyncio.gather(link.receive(), return_exceptions=True)
        with pytest.raises(ApprovalError, match=rf"\({ending}\)"):
            await ask(federation, proposal)
        with pytest.raises(UsageError, match=f"is {ending}"):
            answer(running, proposal.id, ranks=[1])
        assert sum(entry["event"] == "released" for entry in running.audit(0)) == count
        assert ending in [entry["event"] for entry in running.audit(1)]


async def test_a_revocation_stops_an_analysis_under_way(monkeypatch):
    async with cluster(SHARDS, policy="strict") as running:
        id, tables = await approved(running, simple()), Gate._tables

        def revoking(gate, *call):
            if gate.party == "p2":
                kept(running, 2, id).decide("declined")
            return tables(gate, *call)

        monkeypatch.setattr(Gate, "_tables", revoking)
        with pytest.raises(ApprovalError, match="p2"):
            await running.federation.studies.run(simple())
        assert untouched(running)


async def test_a_tracker_that_swaps_the_parties_gets_nothing(monkeypatch):
    async with cluster(spread(patients(), 4), policy="strict", tls=True) as running:
        study, relay = simple(parties=PARTIES), Relay._answer
        await approved(running, study, range(3))
        for roster, error in (PARTIES[:2], AccessError), ((*PARTIES[:2], "p3"), ApprovalError):

            def swapping(self, ask: Ask, analyst: Link, name, roster=roster):
                changed = ask if ask.subject is not None else ask.model_copy(update={"parties": roster})
                return relay(self, changed, analyst, name)

            monkeypatch.setattr(Relay, "_answer", swapping)
            with pytest.raises(error):
                await running.federation.studies.run(study)
        assert untouched(running)


async def test_a_party_that_was_away_gets_the_proposal_and_what_waits_is_bounded(monkeypatch):
    monkeypatch.setattr(store, "MAX_WAITING", 2)
    async with cluster(SHARDS, policy="strict", tls=True) as running:
        studies, added, add = running.federation.studies, asyncio.Event(), store.StudyStore.add
        await running.stop(1)
        assert (await studies.propose(simple())).parties["p1"] == {"state": "away"}
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(
            store.StudyStore, "add", lambda *call: (add(*call), loop.call_soon_threadsafe(added.set))
        )
        await running.start(1)
        await added.wait()
        assert {found["state"] for found in (await studies.status(simple())).parties.values()} == {"waiting"}
        with pytest.raises(DataError, match="'other' is not served"):
            await studies.propose(Study("t", "p").analysis("a", "describe", "other"))
        await studies.propose(simple("second"))
        with pytest.raises(LimitError, match="2 of your studies already wait"):
            await studies.propose(simple("third"))


async def test_one_party_joins_and_another_is_revoked_while_a_study_of_three_others_runs(monkeypatch):
    table = patients()
    shards = spread(table, 5)
    async with cluster(shards[:4], policy="strict", tls=True) as running:
        federation, named = running.federation, ["p0", "p2", "p3"]
        await running.data.describe()
        study = simple(parties=named).analysis("ages", "mean", "data", columns=["age"])
        await approved(running, study, [0, 2, 3])
        loop, under_way, changed, tables = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            asyncio.Event(),
            Gate._tables,
        )

        def held(*call):
            loop.call_soon_threadsafe(under_way.set)
            asyncio.run_coroutine_threadsafe(changed.wait(), loop).result(60)
            return tables(*call)

        monkeypatch.setattr(Gate, "_tables", held)
        run = asyncio.create_task(federation.studies.run(study))
        await under_way.wait()
        shards[4].to_csv(path := running.folder / "p4.csv", index=False)
        own = {
            "party": "p4",
            "rank": None,
            "data": {"data": str(path)},
            "audit_path": running.folder / "p4.jsonl",
        }
        stated = running.settings[0].model_dump(include={"policy", "cache_dir"}) | enrol(
            running, "p4", "party", rank=4
        )
        running.settings.append(
            type(running.settings[0]).load(server_address=running.address, **stated | own)
        )
        await running.start(4)
        await federation.status(wait=True, parties=["p4"])
        authority = Authority(running.folder / "certificates" / "authority")
        authority.revoke("p1")
        crl = (authority.folder / CRL).read_bytes()
        for copy in authority.folder.parent.glob(f"*/{CRL}"):
            copy.write_bytes(crl)
        await running.stop(1)
        changed.set()
        results = await run
        pooled = table[(table.id % 5).isin([0, 2, 3])]
        assert not results.failures and results["fit"].parties == named
        assert float(results["ages"]) == pytest.approx(pooled.age.mean(), rel=1e-14)

        assert [party.name for party in (await federation.status()).parties] == [*named, "p4"]
        with pytest.raises(unpooled.PolicyError, match="unpooled renew data"):
            await running.data.describe()
        with pytest.raises(AccessError, match=r"p1.* is revoked"):
            await federation.dataset("data", ["p0", "p1"])
        later = await results_of(running, simple("With the fifth"), [0, 2, 3, 4])
        assert later.record.proposal == Proposal(
            text=simple("With the fifth").text, analyst="analyst", parties=[*named, "p4"]
        )
        assert later["fit"].rows == (table.id % 5 != 1).sum()
