"""Rules about the source that the import contracts in pyproject.toml cannot state."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pytest
from pydantic import BaseModel

from unpooled.analyses.schema import SchemaReply
from unpooled_worker.service.kinds import KINDS, analysis

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    "unpooled": "shared",
    "unpooled_tracker": "services/tracker",
    "unpooled_worker": "services/worker",
}


def sources(*folders):
    for folder in folders or PACKAGES.values():
        for path in (ROOT / folder).rglob("*.py"):
            yield path, ast.parse(path.read_text("utf-8"))


def test_one_name_means_one_class():
    names = Counter(
        node.name for _, tree in sources() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_release_step_makes_figures():
    makers = {
        path.parent.name
        for path, tree in sources("services")
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).partition(".")[0] == "Figures"
    }
    assert makers == {"disclosure"}
    with pytest.raises(TypeError, match="release step"):
        SchemaReply(split="rows", rows=np.array([7.0]), columns={})


def test_the_tracker_and_the_sdk_load_none_of_the_workers_libraries():
    program = (
        "import sys, unpooled, unpooled_tracker.server, unpooled.cli.analyses\n"
        "[getattr(unpooled, name) for name in unpooled.__all__]\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "unpooled.client.federation" in loaded
    assert not loaded & {"duckdb", "numba", "pyarrow", "pandas", "distributed", "unpooled_worker"}


def test_a_reply_has_no_number_outside_its_figures_but_labels_and_places():
    def numeric(model):
        for name, field in model.model_fields.items():
            kinds = [field.annotation]
            for kind in kinds:
                kinds += get_args(kind)
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from numeric(kind)
            if any(kind in (int, float, bytes, Any) for kind in kinds):
                yield f"{model.__name__}.{name}"

    labels = {"BinCounts.edges", "Ensemble.categories", "Ensemble.classes", "Fitted.reference"}
    labels |= {"Fitted.factors", "Fitted.levels", "LevelCounts.labels", "Summaries.groups"}
    places = {"Ensemble.numbers", "Ensemble.sets", "Ensemble.width", "LevelCounts.cells", "Summaries.places"}
    found = {name for kind in KINDS for name in numeric(analysis(kind).request.reply)}
    assert found == labels | places | {
        "Binned.labels",
        "Binned.places",
        "Curves.df",
        "Ensemble.chosen",
        "Explained.categories",
        "Term.edges",
        "Term.levels",
        "Term.range",
        "Ensemble.resumed",
        "Fitted.iterations",
        "Fitted.parameters",
        "Fitted.test_df",
    }
