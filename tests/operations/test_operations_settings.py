"""The settings reference and the deployment files, against the models."""

import re
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from unpooled.settings import ClientSettings, CommunicatorSettings
from unpooled_tracker.settings import TrackerSettings
from unpooled_worker.service.settings import WorkerSettings

ROOT = Path(__file__).resolve().parents[2]
MODELS = {
    "tracker": TrackerSettings,
    "worker": WorkerSettings,
    "analyst": ClientSettings,
    "rank": CommunicatorSettings,
}
GROUPS = {"all": list(MODELS), "clients": list(MODELS)[1:]}
PAGE = (ROOT / "docs/settings.md").read_text("utf-8")
ROWS = re.findall(r"^\| `FEDERATED_(\w+)` \| (.+?) \| (.+?) \|", PAGE, re.M)


@pytest.mark.parametrize("reader", MODELS)
def test_the_reference_lists_what_each_reads_with_its_default(reader):
    rows = [(n.lower(), default) for n, by, default in ROWS if reader in GROUPS.get(by, by.split(", "))]
    fields = MODELS[reader].model_fields
    assert sorted(name for name, _ in rows) == sorted(fields)
    for name, default in rows:
        field = fields[name]
        assert field.is_required() == (default in ("required", f"required at the {reader}")), name
        if value := re.fullmatch(r"`([^`]+)`", default):
            assert TypeAdapter(field.annotation).validate_python(value[1]) == field.default, name
        else:
            assert field.is_required() or field.default_factory or field.default in (None, ""), name


def test_the_docs_and_the_deployment_files_name_only_settings_that_exist():
    known = {name.upper() for model in MODELS.values() for name in model.model_fields}
    pages = [ROOT / "docs" / name for name in ("deploy.md", "operations.md", "settings.md")]
    for path in [*pages, ROOT / "deploy/Dockerfile", *(ROOT / "deploy").rglob("*.yaml")]:
        assert set(re.findall(r"FEDERATED_([A-Z_]+)", path.read_text("utf-8"))) <= known, path
