"""One of the parties that train a model with stock XGBoost. Nothing here imports Unpooled.

    export FEDERATED_SERVER_ADDRESS=localhost:9091 FEDERATED_WORLD_SIZE=3
    unpooled tracker &
    for rank in 0 1 2; do FEDERATED_RANK=$rank python examples/xgboost_training.py & done

Needs `pip install --no-deps xgboost==3.2.0` and scipy. The data is synthetic.
"""

import argparse

import numpy as np
import xgboost
from numpy.typing import NDArray
from xgboost import collective

PARAMETERS = {"objective": "binary:logistic", "tree_method": "hist", "max_depth": 4, "nthread": 1}
TREES = 20


def table() -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    random = np.random.default_rng(0)
    features = random.integers(-5, 6, (6000, 9)).astype(float)
    risk = features[:, 0] * features[:, 4] / 4 + features[:, 8] + random.normal(size=len(features))
    return features, risk > 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Train as the party that FEDERATED_RANK names.")
    parser.add_argument("--split", choices=["rows", "columns"], default="rows")
    parser.add_argument("--predictions", help="a .npy file for this party's predictions")
    args = parser.parse_args()
    features, labels = table()  # a real party reads its own share only
    with collective.CommunicatorContext(dmlc_communicator="federated"):
        rank, parties = collective.get_rank(), collective.get_world_size()
        if args.split == "rows":
            labels = labels[rank::parties]
            own = xgboost.DMatrix(features[rank::parties].copy(), labels)
        else:
            columns = np.array_split(features, parties, axis=1)[rank].copy()
            own = xgboost.DMatrix(columns, labels if rank == 0 else None, data_split_mode=1)
        predictions = xgboost.train(PARAMETERS, own, TREES).predict(own)
    print(f"rank {rank}: training accuracy {np.mean((predictions > 0.5) == labels):.3f}")
    if args.predictions:
        np.save(args.predictions, predictions)


if __name__ == "__main__":
    main()
