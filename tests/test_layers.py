"""Who may import whom."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    "unpooled": "shared",
    "unpooled_tracker": "services/tracker",
    "unpooled_worker": "services/worker",
}


def imported_by(package):
    found = set()
    for path in (ROOT / PACKAGES[package] / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module.partition(".")[0])
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_the_services_import_only_the_common_package(package):
    assert imported_by(package) & PACKAGES.keys() == {package, "unpooled"}
    assert not imported_by(package) & {"pickle", "cloudpickle", "marshal"}


def test_the_tracker_and_the_sdk_load_none_of_the_workers_libraries():
    program = (
        "import sys, unpooled, unpooled_tracker.server, unpooled.cli.statistics\n"
        "[getattr(unpooled, name) for name in unpooled.__all__]\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "unpooled.client.federation" in loaded
    assert not loaded & {"numba", "pyarrow", "pandas", "distributed", "unpooled_worker"}
