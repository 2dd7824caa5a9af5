"""An ensemble as the parties send it, and in XGBoost's JSON model format."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.figures import Figures
from unpooled.protocol.replies import Reply
from unpooled.protocol.terms import Label

NODE_FIELDS = ("feature", "condition", "default_left", "weight", "gain", "cover")
_NO_PARENT = 2**31 - 1
_INT64 = 15  # XGBoost's code for the type
_UNFIT_NAME = re.compile(r"[\[\]<\x00-\x08\x0b\x0c\x0e-\x1f]")  # XGBoost refuses or misreads these


class Ensemble(Reply):
    """Trained trees. A leaf has the feature -1, and its value as its condition."""

    rows: Figures
    people: Figures | None
    features: list[str]
    numbers: list[int] | None  # the features' numbers in the model, where the columns have no names
    width: int  # of the matrix that the model reads
    categories: dict[str, list[Label]]
    withheld: dict[str, str]  # why a feature lacks some or all of its categories
    classes: list[Label]
    base_score: Figures
    nodes: Figures  # a row of NODE_FIELDS each: round by round, class by class, and breadth first
    sets: list[list[int]]  # for each categorical split, the categories that go right
    history: Figures  # by round and metric
    resumed: int  # rounds that came from a checkpoint


def _floats(values: Any) -> list[float]:
    """The shortest decimals that read back as these float32."""
    return [float(str(value)) for value in np.asarray(values, np.float32)]


def _trees(nodes: NDArray[np.float64]) -> Iterator[NDArray[np.float64]]:
    """A tree ends where it has one more leaf than splits."""
    surplus = np.cumsum(np.where(nodes[:, 0] < 0, 1, -1))
    ends = np.flatnonzero(np.diff(np.maximum.accumulate(surplus.clip(0)), prepend=0)) + 1
    return iter(np.split(nodes, ends[:-1]))


def _tree(
    nodes: NDArray[np.float64],
    numbers: list[int],
    width: int,
    categorical: set[int],
    sets: Iterator[list[int]],
) -> dict[str, Any]:
    features, conditions, default_left, weights, gains, covers = nodes.T
    splits = features >= 0
    left = np.where(splits, 2 * np.cumsum(splits) - 1, -1)
    places = features.astype(int).tolist()
    chosen = {node: next(sets) for node, place in enumerate(places) if place in categorical}
    sizes = [len(categories) for categories in chosen.values()]
    return {
        "base_weights": _floats(weights),
        "categories": [category for categories in chosen.values() for category in categories],
        "categories_nodes": list(chosen),
        "categories_segments": [0, *accumulate(sizes)][:-1],
        "categories_sizes": sizes,
        "default_left": default_left.astype(int).tolist(),
        "left_children": left.tolist(),
        "loss_changes": _floats(gains),
        "parents": [_NO_PARENT, *np.flatnonzero(splits).repeat(2).tolist()],
        "right_children": (left + splits).tolist(),
        "split_conditions": _floats(conditions),
        "split_indices": [numbers[place] if place >= 0 else 0 for place in places],
        "split_type": [int(place in categorical) for place in places],
        "sum_hessian": _floats(covers),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(width),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
    }


def _encoder(columns: list[list[Label] | None]) -> dict[str, Any]:
    """With this, XGBoost matches a data frame's categories by label. It has no place for some labels."""
    known = [labels for labels in columns if labels is not None]
    usable = all(
        label.isascii() if isinstance(label, str) else isinstance(label, int)
        for labels in known
        for label in labels
    )
    if not known or not usable:
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    encodings: list[dict[str, Any]] = []
    for labels in columns:
        if labels and isinstance(labels[0], int):
            encodings.append({"type": _INT64, "values": labels})
        else:
            texts = [str(label).encode() for label in labels or []]
            offsets = [0, *accumulate(map(len, texts))] if texts else []
            encodings.append({"offsets": offsets, "values": list(b"".join(texts))})
    sizes = [len(labels or []) for labels in columns]
    order = [code for size in sizes for code in range(size)]
    return {"enc": encodings, "feature_segments": [0, *accumulate(sizes)], "sorted_idx": order}


def xgboost_model(head: Ensemble, objective: str, parameters: dict[str, Any]) -> dict[str, Any]:
    numbers = head.numbers or list(range(len(head.features)))
    categorical = {place for place, name in enumerate(head.features) if name in head.categories}
    columns: list[list[Label] | None] = [None] * head.width
    for place in categorical:
        columns[numbers[place]] = head.categories[head.features[place]]
    sets, groups = iter(head.sets), len(head.base_score.values)
    trees = [
        _tree(own, numbers, head.width, categorical, sets) | {"id": at}
        for at, own in enumerate(_trees(head.nodes.values))
    ]
    classes = groups if groups > 1 else 0
    notes = {
        "features": dict(zip(head.features, numbers, strict=True)),
        "categories": head.categories,
        "classes": head.classes,
    }
    types = ["float" if labels is None else "c" for labels in columns]
    named = not head.numbers and not any(map(_UNFIT_NAME.search, head.features))
    learner = {
        "attributes": {f"unpooled_{name}": json.dumps(value) for name, value in notes.items()},
        "feature_names": head.features if named else [],
        "feature_types": types if categorical or named else [],
        "gradient_booster": {
            "model": {
                "cats": _encoder(columns),
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": list(range(0, len(trees) + 1, groups)),
                "tree_info": [at % groups for at in range(len(trees))],
                "trees": trees,
            },
            "name": "gbtree",
        },
        "learner_model_param": {
            "base_score": json.dumps(_floats(head.base_score.values), separators=(",", ":")),
            "boost_from_average": "1",
            "num_class": str(classes),
            "num_feature": str(len(columns)),
            "num_target": "1",
        },
        "objective": {"name": objective}
        | ({"softmax_multiclass_param": {"num_class": str(classes)}} if classes else parameters),
    }
    return {"learner": learner, "version": [3, 2, 0]}
