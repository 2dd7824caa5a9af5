"""One of the parties that fit a logistic model by federated averaging.

    export FEDERATED_SERVER_ADDRESS=localhost:9091 FEDERATED_WORLD_SIZE=3
    unpooled tracker &
    for party in 1 2 3; do python examples/federated_averaging.py & done

The data is synthetic. The sums are masked, so the tracker sees no party's weights.
"""

import asyncio

import numpy as np
from numpy.typing import NDArray

import unpooled

Floats = NDArray[np.float64]
ROUNDS, LOCAL_STEPS, RATE = 60, 5, 1.0


def own_rows(rank: int) -> tuple[Floats, Floats]:
    random = np.random.default_rng(rank)
    features = random.normal(size=(1000 * (rank + 1), 3))
    chance = 1 / (1 + np.exp(-features @ [1.5, -2, 0.5]))
    return features, random.binomial(1, chance).astype(float)


def improved(weights: Floats, features: Floats, labels: Floats) -> Floats:
    for _ in range(LOCAL_STEPS):
        errors = 1 / (1 + np.exp(-features @ weights)) - labels
        weights = weights - RATE * errors @ features / len(labels)
    return weights


async def main() -> None:
    async with unpooled.communicator() as comm:
        features, labels = own_rows(comm.rank)
        share = len(labels) / await comm.allreduce(len(labels), masked=True)
        weights = await comm.broadcast(np.zeros(3) if comm.rank == 0 else None)
        for _ in range(ROUNDS):
            weights = await comm.allreduce(share * improved(weights, features, labels), masked=True)
    print(weights.tolist())


if __name__ == "__main__":
    asyncio.run(main())
