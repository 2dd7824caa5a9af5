"""The public studies as files for the parties, and pooled as pandas reads them."""

import io

import numpy as np
import pandas as pd

from unpooled import Event, Range
from unpooled.render.grid import plain

HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
DISEASE = Event("num", Range(1))


def heart(shared):
    shards = [f"{HEART}\n{path.read_text()}" for path in sorted((shared / "data/heart").glob("processed.*"))]
    return shards, pd.concat([pd.read_csv(io.StringIO(s), na_values="?") for s in shards], ignore_index=True)


def trial(shared):
    text = (shared / "data/trial/opt.csv").read_text()
    head, *lines = text.splitlines()
    clinics = sorted({line.split(",")[2] for line in lines})
    shards = ["\n".join([head, *(line for line in lines if line.split(",")[2] == c), ""]) for c in clinics]
    trimmed = "\n".join(",".join(cell.strip() for cell in line.split(",")) for line in [head, *lines])
    return shards, pd.read_csv(io.StringIO(trimmed), na_values=".")


def dealt(table, parties=3, seed=0):
    """The rows in another order, in shards of about equal size."""
    order = np.random.default_rng(seed).permutation(len(table))
    return [table.iloc[part] for part in np.array_split(order, parties)]


def bits(result):
    """All figures, but not who held the rows."""
    return {key: value for key, value in plain(result.to_dict()).items() if key != "parties"}


def libsvm(folder, table, parties):
    """Sparse shards, whose columns are label, c1, c2, ..."""
    paths = [folder / f"part{rank}.libsvm" for rank in range(parties)]
    for path, shard in zip(paths, np.array_split(table, parties), strict=True):
        rows = [[repr(y), *(f"{j}:{v!r}" for j, v in enumerate(x, 1) if v)] for y, *x in shard.tolist()]
        path.write_text("".join(" ".join(row) + "\n" for row in rows))
    return paths
