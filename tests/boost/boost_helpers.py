"""Tables to learn from, ways to split them, and XGBoost on the pooled rows."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from conftest import unavailable
from unpooled_worker.analyses.boost import training

LABELS = {
    "reg:squarederror": "amount",
    "binary:logistic": "flag",
    "multi:softprob": "kind",
    "count:poisson": "visits",
}
FEATURES = ["a", "b", "c", "ward", "shift"]


def peer():
    try:
        import xgboost
    except ImportError:
        unavailable("XGBoost is not installed")
    xgboost.set_config(nthread=1)
    return xgboost


def table(rows, seed=0, decimals=None):
    """Numbers and categories, both with gaps that say something, and a label for each objective."""
    random = np.random.default_rng(seed)
    a, b, c = (
        random.normal(size=(3, rows)) if decimals is None else random.normal(size=(3, rows)).round(decimals)
    )
    ward, shift = random.integers(9, size=rows), random.integers(3, size=rows)
    gaps = random.random((2, rows)) < 0.15
    signal = a * b + np.where(gaps[0], -1, np.sin(2 * c)) + np.where(gaps[1], 1, ward % 3 - 1) + (shift == 1)
    noisy = signal + random.normal(size=rows) / 2
    return pd.DataFrame(
        {
            "a": a,
            "b": b,
            "c": np.where(gaps[0], np.nan, c),
            "ward": np.where(gaps[1], None, np.array(list("qwertyuio"))[ward]),
            "shift": np.array(["night", "early", "late"])[shift],
            "amount": 20 + 3 * noisy,
            "flag": (noisy > 0.5).astype(int),
            "kind": np.digitize(noisy, [-1, 0.5, 1.5]),
            "visits": random.poisson(np.exp(signal.clip(-2, 2) / 2)),
        }
    )


def skewed(frame, label, shares=(0.02, 0.2)):
    """Parties of very unequal size, each with its own end of the label."""
    ordered = frame.sort_values(label, kind="stable")
    ends = [0, *(int(share * len(frame)) for share in shares), len(frame)]
    return [ordered[start:stop] for start, stop in pairwise(ends)]


def dealt(frame, parties=3):
    return [frame[rank::parties] for rank in range(parties)]


def matrix(frame, model, label=None):
    """As the documentation says to prepare new data."""
    features = frame[model.features].copy()
    for name, levels in model.categories.items():
        features[name] = pd.Categorical(features[name].where(features[name].isin(levels)), levels)
    return peer().DMatrix(features, label, enable_categorical=True, nthread=1)


def pooled(data, trees, **parameters):
    if parameters["objective"].startswith("multi"):
        parameters["num_class"] = int(data.get_label().max()) + 1
    return peer().train(parameters | {"nthread": 1}, data, trees)


def score(booster, data, metric):
    booster.set_param("eval_metric", metric)
    return float(booster.eval(data).rpartition(":")[2])


def trees_of(model):
    return json.loads(model.to_json())["learner"]["gradient_booster"]["model"]["trees"]


@pytest.fixture
def margins(monkeypatch):
    """Gets what each party's trainer ends with, which never leaves the party: by rank, then by dataset."""
    seen, run = {}, training.Training.run

    def read(page, scratch, rounds):
        with scratch.rows(page) as rows:
            return rows.margins[rounds % 2].T.copy()

    def watched(self):
        reply = run(self)
        seen[self._pool.group.rank] = [
            np.concatenate(list(sample.rows.map(read, sample.scratch, len(self.trees))))
            for sample in self._samples
        ]
        return reply

    monkeypatch.setattr(training.Training, "run", watched)
    return lambda dataset: np.concatenate([seen[rank][dataset] for rank in sorted(seen)]).squeeze()
