"""The examples and the real XGBoost client, as processes around `unpooled tracker`."""

import importlib.metadata
import json
import runpy
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import statsmodels.api as sm
from collective_helpers import ROOT, certificates

import harness
from conftest import unavailable

TRAINING, AVERAGING = (
    str(ROOT / f"examples/{name}.py") for name in ("xgboost_training", "federated_averaging")
)
FAULTY_CLIENT = """
import os, sys, time
import numpy as np
from xgboost import collective

with collective.CommunicatorContext(dmlc_communicator="federated"):
    assert collective.allreduce(np.ones(2, "i2"), collective.Op.SUM).tolist() == [3, 3]
    if collective.get_rank() == 1:
        exec(sys.argv[1])
    assert collective.broadcast("again", 0) == "again"
"""


@pytest.fixture(scope="module")
def xgboost():
    if [found.version for found in importlib.metadata.distributions(name="xgboost")][:1] != ["3.2.0"]:
        unavailable("needs pip install --no-deps xgboost==3.2.0")
    return importlib.import_module("xgboost")


@pytest.fixture(scope="module")
def tracker():
    with harness.serving(harness.TRACKER, world_size=3, ping_timeout=2, **certificates()) as service:
        yield service
        service.process.terminate()
        assert service.process.wait(20) == 0


def run_ranks(tracker, arguments):
    """Each rank's exit code and output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                harness.started(
                    [sys.executable, *arguments(rank)], tracker.settings | {"rank": rank}, **options
                )
            )
            for rank in range(3)
        ]
        outputs = [rank.communicate(timeout=90)[0] for rank in ranks]
        return [rank.returncode for rank in ranks], outputs


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), 9)", "rank 1 left or was lost"),
        ("collective.allreduce(np.ones(2), collective.Op.SUM)", "rank 1: allreduce"),
    ],
)
def test_stock_clients_fail_with_the_cause(xgboost, tracker, fault, words):
    codes, outputs = run_ranks(tracker, lambda _: ["-c", FAULTY_CLIENT, fault])
    assert all(codes), outputs
    assert words in outputs[0] and words in outputs[2]


def test_a_stock_client_that_computes_is_not_taken_for_dead(xgboost, tracker):
    busy = "time.sleep(9)"  # past every ping timeout; only its background poller answers
    codes, outputs = run_ranks(tracker, lambda _: ["-c", FAULTY_CLIENT, busy])
    assert codes == [0, 0, 0], outputs


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_stock_training_predicts_as_on_the_pooled_table(xgboost, tracker, split, tmp_path):
    codes, outputs = run_ranks(
        tracker, lambda rank: [TRAINING, "--split", split, "--predictions", str(tmp_path / f"{rank}.npy")]
    )
    assert codes == [0, 0, 0], outputs
    example = runpy.run_path(TRAINING)
    table = xgboost.DMatrix(*example["table"]())
    pooled = xgboost.train(example["PARAMETERS"], table, example["TREES"]).predict(table)
    for rank in range(3):
        due = pooled[rank::3] if split == "rows" else pooled
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), due, atol=1e-5)


def test_federated_averaging_nears_the_pooled_fit(tracker):
    codes, outputs = run_ranks(tracker, lambda _: [AVERAGING])
    assert codes == [0, 0, 0], outputs
    assert len(set(outputs)) == 1
    rows = map(runpy.run_path(AVERAGING)["own_rows"], range(3))
    features, labels = map(np.concatenate, zip(*rows, strict=True))
    np.testing.assert_allclose(
        json.loads(outputs[0]), sm.Logit(labels, features).fit(disp=0).params, atol=0.01
    )
