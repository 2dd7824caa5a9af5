import asyncio
import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import unpooled
from cluster import TRUSTING, cluster
from unpooled.protocol.errors import by_name
from unpooled.protocol.messages import Answer, Ask, Order, Progress, Signed
from unpooled.protocol.requests import Question
from unpooled.security.identity import Credentials
from unpooled.settings import ClientSettings
from unpooled.transport.dial import dial
from unpooled.transport.link import Link
from unpooled_worker.disclosure.state import PartyState
from unpooled_worker.service import audit
from unpooled_worker.service.kinds import KINDS
from unpooled_worker.service.model_store import ModelStore

# What each kind of request needs. A new kind fails these tests until it is here.
MODEL = unpooled.load_model(Path(__file__).parents[1] / "stored" / "version_1" / "model-reg.json")
SAMPLES = {
    "schema": {},
    "aggregate": {"statistic": "sum"},
    "per_row": {"statistic": "sum"},
    "quantile": {"q": [0.5]},
    "describe": {},
    "flow": {},
    "outline": {},
    "table1": {"by": "g"},
    "balance": {"by": "g", "weights": "y"},
    "crosstab": {"row": "g", "column": "y"},
    "univar": {"types": [1, 2, 2]},
    "histogram": {},
    "covariance": {},
    "glm": {"outcome": "y", "predictors": "x"},
    "mixed": {"formula": "x ~ g + (1 | @party)"},
    "cox": {"formula": "Surv(exp(x), y) ~ g + strata(@party)"},
    "survival": {"formula": "Surv(exp(x), y) ~ g"},
    "effect": {"outcome": "y", "arm": "g"},
    "subgroups": {"formula": "x ~ y", "by": "g"},
    "meta": {"formula": "x ~ y"},
    "boost": {"label": "y", "trees": 1},
    "scorecard": {"outcome": "y"},
    "evaluate": {"score": "x", "outcome": "y"},
    "stability": {"baseline": "data"},
    "explain": {"model": MODEL.id},
}


def parts(rows=240):
    chance = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": chance.normal(size=rows), "y": chance.integers(0, 2, rows), "g": np.arange(rows) % 2}
    )
    return [table[rank::3] for rank in range(3)]


def question(kind, **changes):
    key = X25519PrivateKey.generate().public_key().public_bytes_raw()
    asked = {"kind": kind, "dataset": "data", "parameters": SAMPLES[kind], "reply_key": key}
    return Question(**asked | {"nonce": str(time.time_ns()), "time": time.time()} | changes)


def credentials(running, member="analyst"):
    return Credentials.of(ClientSettings.load(server_address=running.address, **running.members[member]))


async def send(running, signed):
    """As any client might, not only our SDK."""
    for settings in running.settings:
        ModelStore(PartyState(settings.audit_path, settings.party).folder / "models").keep(MODEL)
    line = await dial(
        ClientSettings.load(server_address=running.address, **running.members.get("analyst", {}))
    )
    try:
        link = await line.call("Ask")
        await link.send(
            Ask(request=signed if isinstance(signed, Signed) else Signed(text=signed.model_dump_json()))
        )
        while isinstance(head := (await link.receive())[0], Progress):
            pass
        assert isinstance(head, Answer)
    finally:
        line.close()


def test_every_kind_of_request_is_known_to_the_gate_and_to_these_tests():
    assert set(KINDS) == SAMPLES.keys()


async def test_every_kind_is_recorded_at_every_party():
    async with cluster(parts()) as running:
        for kind in KINDS:
            await send(running, question(kind))
            for rank in range(3):
                entry = running.audit(rank)[-1]
                assert (entry["event"], entry["request"]["kind"]) == ("released", kind)


@pytest.mark.parametrize(
    ("policy", "message"),
    [({"base": "open", "min_parties": 4}, "min_parties"), ({"requests": []}, "does not allow")],
)
async def test_every_kind_is_refused_by_one_partys_policy(policy, message):
    async with cluster(parts(), policy=["open", policy, "open"]) as running:
        kinds = {*KINDS} - {"outline"} if message == "min_parties" else KINDS  # it has no figure then
        for kind in kinds:
            with pytest.raises(unpooled.PolicyError, match=message):
                await send(running, question(kind))
        await running.stop(1)
        assert [entry["event"] for entry in running.audit(1)[1:]] == ["refused"] * len(kinds)


async def test_no_kind_is_released_if_one_party_cannot_record_it():
    async with cluster(parts()) as running:
        running.settings[2].audit_path.unlink()
        running.settings[2].audit_path.mkdir()
        for kind in KINDS:
            with pytest.raises(unpooled.StorageError, match="p2: the audit log cannot be written"):
                await send(running, question(kind))


@pytest.mark.parametrize("text", ['{"request": {"kind": "eval", "dataset": "data"}}', "[]", "", "[" * 10**5])
async def test_what_is_no_request_is_refused(text):
    async with cluster(parts()) as running:
        with pytest.raises(unpooled.UsageError, match="malformed"):
            await send(running, Signed(text=text))
        assert await running.data.count() == 720


async def test_a_request_must_be_an_analysts_own_and_fresh():
    async with cluster(parts(), tls=True) as running:
        analyst, text = credentials(running), question("describe").model_dump_json()
        await send(running, signed := analyst.sign(text))
        refused = {
            "replay": signed,
            "not signed": Signed(text=text),
            "false signature": signed.model_copy(update={"text": question("schema").model_dump_json()}),
            "not by an analyst": credentials(running, "p1").sign(question("schema").model_dump_json()),
            "over a day old": analyst.sign(question("schema", time=time.time() - 10**5).model_dump_json()),
        }
        for message, request in refused.items():
            with pytest.raises(unpooled.AccessError, match=message):
                await send(running, request)


@pytest.mark.parametrize("tls", [False, True])
async def test_a_tracker_that_asks_one_party_something_else_gets_nothing(monkeypatch, tls):
    async with cluster(parts(), tls=tls) as running:
        text, expect = question("per_row").model_dump_json(), Link.expect
        others = [credentials(running).sign(text) if tls else Signed(text=text)]

        async def swapping(link, kind):
            head = await expect(link, kind)
            return head.model_copy(update={"request": others.pop()}) if kind is Order and others else head

        monkeypatch.setattr(Link, "expect", swapping)
        await running.stop(1)
        await running.start(1)
        with pytest.raises(unpooled.AccessError, match="not asked the same"):
            await running.data.sum()
        await running.stop_all()
        assert not any(entry["event"] == "released" for rank in range(3) for entry in running.audit(rank))


async def test_the_log_says_who_got_what_from_which_data():
    async with cluster(parts(), policy=TRUSTING, tls=True) as running:
        least = await running.data.min(0)
        parts(300)[1].to_csv(running.folder / "data-p1.csv", index=False)
        await running.data.count(0)
        started, asked, first, _, second = audit.read(running.settings[1].audit_path)
        proof = Signed.model_validate_json(json.dumps(asked["signed"]))
        assert credentials(running).trust.author(proof, "it").name == "analyst" and asked["id"] == first["id"]
        assert running.settings[1].audit_path.stat().st_mode & 0o077 == 0
    assert started["policy"]["min_count"] == 11
    assert (first["analyst"], first["request"]["statistic"]) == ("analyst", "min")
    figures = first["released"]["head"]["figures"]
    assert first["released"]["values"][figures["at"] :] == [None, 0, 0] and figures["marks"] == [2, 0, 0]
    assert figures["reasons"] == [least.withheld["x"]["min"]]
    assert first["data"]["data"] != second["data"]["data"]


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (lambda lines: [lines[0], lines[1].replace("refused", "released"), lines[2]], 2),
        (lambda lines: lines[1:], 1),
        (lambda lines: [lines[0], lines[2], lines[1]], 2),
        (lambda lines: [*lines, lines[2]], 4),
        (lambda lines: [*lines[:2], lines[2][:-9]], 3),
    ],
)
def test_an_edited_log_does_not_verify(tmp_path, edit, line):
    path = tmp_path / "log.jsonl"
    for event in ("started", "refused", "released"):
        audit.AuditLog(path).write(event, analyst="a\x1b[2Jb")
    assert len(list(audit.read(path))) == 3
    path.write_text("".join(edit(path.read_text().splitlines(keepends=True))))
    with pytest.raises(unpooled.StorageError, match=f"line {line}:"):
        list(audit.read(path))


def test_the_audit_command(tmp_path):
    def run(*more):
        command = [sys.executable, "-m", "unpooled", "audit", path, *more]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    path = tmp_path / "log.jsonl"
    audit.AuditLog(path).write("refused", analyst="a\x1b[2Jb", request={"kind": "describe"}, reason="too few")
    shown = run()
    assert shown.returncode == 0 and "refused: too few" in shown.stdout and "\x1b" not in shown.stdout
    assert json.loads(run("--format", "json").stdout)["hash"] in shown.stdout
    path.write_text(path.read_text().replace("few", "old"))
    assert run().returncode == 1


async def test_workers_that_share_a_log_keep_one_chain_and_a_moved_log_is_followed(tmp_path):
    path = tmp_path / "shared.jsonl"
    async with cluster(parts(), audit_path=path) as running:
        await asyncio.gather(*(running.data.sum() for _ in range(20)))
        entries = list(audit.read(path))
        assert len(entries) == 3 * (1 + 2 * 20) and not any("follows" in entry for entry in entries)
        path.rename(tmp_path / "earlier.jsonl")
        await running.data.sum()
    assert next(audit.read(path))["follows"] in {entry["hash"] for entry in entries}


async def test_no_kind_but_the_overviews_is_answered_by_default():
    async with cluster(parts(), policy="strict") as running:
        for kind in KINDS:
            in_overview = kind in ("schema", "outline", "quantile", "describe", "univar", "histogram")
            with nullcontext() if in_overview else pytest.raises(unpooled.PolicyError):
                await send(running, question(kind))
            with pytest.raises(unpooled.PolicyError):
                where = {"where": [{"column": "g", "levels": [1]}]}
                await send(running, question(kind, parameters=SAMPLES[kind] | where))


async def test_an_errors_subclass_crosses_the_wire(monkeypatch):
    class Narrow(unpooled.LimitError):
        pass

    def failing(*_):
        raise Narrow("too narrow")

    monkeypatch.setattr("unpooled_worker.disclosure.release.ExactRelease.rows", failing)
    async with cluster(parts()) as running:
        with pytest.raises(Narrow, match=r"^too narrow$"):
            await running.data.schema()
    assert type(by_name("OfALaterRelease.PolicyError", "")) is unpooled.PolicyError


@pytest.mark.parametrize("policy", ["open", TRUSTING, "strict"])
async def test_an_agreement_does_not_outlive_its_roster(policy):
    async with cluster(np.split(np.random.default_rng(0).normal(size=400), 4), policy=policy) as running:
        assert (await running.data.describe()).rows == 400
        await running.stop(3)
        await running.restart_tracker(world_size=3)
        with pytest.raises(unpooled.PolicyError, match="renew") if policy == "strict" else nullcontext():
            described = await running.data.describe()
            assert (described.rows, described["c1"]["count"], len(described.parties)) == (300, 300, 3)
