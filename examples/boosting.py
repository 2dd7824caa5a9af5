"""Train boosted trees on three hospitals' rows, and use the model in XGBoost. Needs pandas and xgboost."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

import unpooled


def patients(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    age, ward = random.integers(18, 95, rows), random.choice(["heart", "lung", "bone", "eye"], rows)
    risk = (age - 65) / 15 + 1.5 * (ward == "heart") + random.logistic(size=rows)
    return pd.DataFrame({"age": age, "ward": ward, "readmitted": (risk > 0).astype(int)})


async def train(folder: Path) -> unpooled.BoostedTrees:
    datasets = {name: [folder / f"{name}-{party}.csv" for party in "abc"] for name in ("earlier", "later")}
    for seed, path in enumerate([*datasets["earlier"], *datasets["later"]]):
        patients(2000, seed).to_csv(path, index=False)
    async with unpooled.local(datasets) as federation:
        earlier = await federation.dataset("earlier")
        return await earlier.boost(
            "readmitted",
            objective="binary:logistic",
            trees=100,
            max_depth=3,
            validation="later",
            eval_metric=["auc", "logloss"],
            early_stopping_rounds=5,
        )


with tempfile.TemporaryDirectory() as name:
    model = asyncio.run(train(Path(name)))
print(model)

new = patients(5, seed=9)[model.features]
coded = new.assign(ward=pd.Categorical(new["ward"], model.categories["ward"]))
print(new.assign(risk=model.to_xgboost().predict(xgboost.DMatrix(coded, enable_categorical=True))))
