"""Trees in XGBoost's JSON model format."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.terms import Label

from .scorers import TreeScorer, packed, tree_starts

_NO_PARENT = 2**31 - 1
_INT64 = 15  # XGBoost's code for the type
_UNFIT_NAME = re.compile(r"[\[\]<\x00-\x08\x0b\x0c\x0e-\x1f]")  # XGBoost refuses or misreads these
_NOTED = {"outcome", "base_margin", "numbers"}
Spellings = dict[bytes, int]  # each one's category


def _floats(values: Any) -> list[float]:
    """The shortest decimals that read back as these float32."""
    return [float(str(value)) for value in np.asarray(values, np.float32)]


def _tree(
    nodes: NDArray[np.float32],
    numbers: list[int],
    width: int,
    categorical: dict[int, list[int]],
    sets: Iterator[list[int]],
) -> dict[str, Any]:
    features, conditions, default_left, weights, gains, covers = nodes.T
    splits = features >= 0
    left = np.where(splits, 2 * np.cumsum(splits) - 1, -1)
    places = features.astype(int).tolist()
    chosen = {node: {*next(sets)} for node, place in enumerate(places) if place in categorical}
    chosen = {
        node: {code for code, meant in enumerate(categorical[places[node]]) if meant in own}
        for node, own in chosen.items()
    }
    sizes = [len(categories) for categories in chosen.values()]
    return {
        "base_weights": _floats(weights),
        "categories": [category for categories in chosen.values() for category in sorted(categories)],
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


def _spellings(labels: list[Label]) -> Spellings:
    """Each label's bytes, and then what XGBoost 3.1 and 3.2 make of a data frame's labels.

    They cut the labels' bytes by their numbers of letters, which garbles all from the first accent on.
    """
    texts = [*map(str, labels)]
    found, joined = {text.encode(): at for at, text in enumerate(texts)}, "".join(texts).encode()
    every = dict(found)
    for at, (start, stop) in enumerate(pairwise(accumulate(map(len, texts), initial=0))):
        for garbled in (joined[start:stop], texts[at].encode()[: stop - start]):
            if every.setdefault(garbled, at) != at:
                return found  # one would pass for another, so those releases must refuse the column
    return every


def _encoder(columns: list[list[Label]]) -> dict[str, Any]:
    """With this, XGBoost matches a data frame's categories by label. One with decimals goes by its place."""
    encodings, orders = list[dict[str, Any]](), list[list[int]]()
    for labels in columns if any(columns) else ():
        keys: list[Any] = labels if all(isinstance(label, int) for label in labels) else [*range(len(labels))]
        if labels and not isinstance(labels[0], str):
            encodings.append({"type": _INT64, "values": keys})
        else:
            keys = [np.frombuffer(text, np.int8).tolist() for text in _spellings(labels)]
            offsets = [*accumulate(map(len, keys), initial=0)] if keys else []
            encodings.append({"offsets": offsets, "values": [byte for key in keys for byte in key]})
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    segments = [*accumulate(map(len, orders), initial=0)] if orders else []
    return {
        "enc": encodings,
        "feature_segments": segments,
        "sorted_idx": [at for own in orders for at in own],
    }


def xgboost_model(model: TreeScorer, parameters: dict[str, Any]) -> dict[str, Any]:
    numbers = model.numbers or list(range(len(model.features)))
    columns, categorical = [list[Label]() for _ in range(model.width)], {}
    for place, name in enumerate(model.features):
        if labels := model.categories.get(name):
            columns[numbers[place]] = labels
            categorical[place] = [
                *(_spellings(labels).values() if isinstance(labels[0], str) else range(len(labels)))
            ]
    sets, groups = iter(model.sets), model.groups
    trees = [
        _tree(own, numbers, model.width, categorical, sets) | {"id": at}
        for at, own in enumerate(np.split(model.nodes, tree_starts(model.nodes)[1:-1]))
    ]
    classes = groups if groups > 1 else 0
    notes = {
        "features": dict(zip(model.features, numbers, strict=True)),
        "categories": model.categories,
        "classes": model.classes,
        "model": model.model_dump(include=_NOTED),
    }
    types = ["c" if labels else "float" for labels in columns]
    named = not model.numbers and not any(map(_UNFIT_NAME.search, model.features))
    learner = {
        "attributes": {f"unpooled_{name}": json.dumps(value) for name, value in notes.items()},
        "feature_names": model.features if named else [],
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
            # No list, which XGBoost before 3.1 would take for 0.5.
            "base_score": repr(_floats([model.base_score])[0]),
            "boost_from_average": "1",
            "num_class": str(classes),
            "num_feature": str(len(columns)),
            "num_target": "1",
        },
        "objective": {"name": model.objective}
        | ({"softmax_multiclass_param": {"num_class": str(classes)}} if classes else parameters),
    }
    return {"learner": learner, "version": [3, 2, 0]}


def read_xgboost_model(document: dict[str, Any]) -> TreeScorer:
    """Of a file that this or an earlier release wrote."""
    learner, nodes, sets = document["learner"], [], []
    notes = {name.removeprefix("unpooled_"): json.loads(text) for name, text in learner["attributes"].items()}
    features, objective, categories = [*notes["features"]], learner["objective"]["name"], notes["categories"]
    places = {number: place for place, number in enumerate(notes["features"].values())}
    for tree in learner["gradient_booster"]["model"]["trees"]:
        own = zip(tree["split_indices"], tree["left_children"], strict=True)
        used = [places[number] if left >= 0 else -1 for number, left in own]
        fields = ("split_conditions", "default_left", "base_weights", "loss_changes", "sum_hessian")
        nodes.append(np.array([used, *map(tree.get, fields)]).T)
        for node, start, size in zip(
            *(tree[f"categories_{key}"] for key in ("nodes", "segments", "sizes")), strict=True
        ):
            count = len(categories[features[used[node]]])
            sets.append([code for code in tree["categories"][start : start + size] if code < count])
    parameters = learner["learner_model_param"]
    return TreeScorer(
        **{"outcome": None, "numbers": None} | notes.get("model", {}),
        **packed(np.vstack(nodes), np.ravel(json.loads(parameters["base_score"]))),
        binary=objective == "binary:logistic",
        objective=objective,
        features=features,
        width=int(parameters["num_feature"]),
        categories=categories,
        classes=notes["classes"],
        sets=sets,
    )
