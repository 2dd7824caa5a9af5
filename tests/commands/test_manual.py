"""The manual's pages show what their commands print."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STEP = re.compile(r"```sh\n(unpooled .*)\n```\n\n```\n((?s:.*?))```")


def run(command, folder):
    """With a known secret, so that figures are rounded as they were for the page."""
    (folder / "secret").write_bytes(bytes(32))
    own = {"FEDERATED_CACHE_DIR": str(folder), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ran = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | own,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return ran.stdout.decode()


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d", "", text)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    told = run(f"python '{ROOT}/examples/study.py' trial", folder)
    assert "synthetic" in told and "The report is trial/study.html" in told
    return folder


@pytest.mark.parametrize("page", ["study", "policy"])
def test_each_command_prints_what_the_page_shows(trial, page):
    steps = STEP.findall((ROOT / f"docs/{page}.md").read_text())
    assert len(steps) > 5
    for command, shown in steps:
        assert undated(run(command, trial)) == undated(shown)
    if page == "study":
        report = (trial / "study.html").read_text()
        sections = ["Parties", "Missing data", "Table 1", "Histograms", "Correlations"]
        assert re.findall("<h2>(.*?)</h2>", report) == sections
        assert "withheld: it would give away a count below 11" in report


def test_each_analysis_prints_what_its_example_shows():
    names, checked = {}, 0
    with ExitStack() as stack:
        stack.callback(lambda: names["federation"].close())
        for block in re.findall(r"```pycon\n(.*?)```", (ROOT / "docs/analyses.md").read_text(), re.S):
            # Not doctest, which would need a marker on every blank line of an output.
            for source, shown in re.findall(r">>> (.*\n(?:\.\.\. .*\n)*)((?:(?!>>>).*\n)*)", block):
                with redirect_stdout(StringIO()) as printed:
                    exec(compile(source.replace("\n... ", "\n"), "analyses.md", "single"), names)
                assert printed.getvalue() == shown
                checked += bool(shown)
    assert checked > 15
