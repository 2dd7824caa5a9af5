"""The tutorial and the example as a user runs them, the grammar, and how results are shown."""

import asyncio
import csv
import io
import math
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from study_helpers import bits, dealt

from cluster import cluster
from unpooled import Bins, Event, Range, UsageError
from unpooled.cli.picking import picked, variable

ROOT = Path(__file__).resolve().parents[2]
UNPOOLED = [sys.executable, "-c", "from unpooled.cli.app import main; main()"]


async def test_the_example_runs_and_the_tutorial_shows_what_its_commands_print(tmp_path):
    steps = re.findall(r"```sh\n(.*)\n```\n(?:\n```\n((?s:.*?))```)?", (ROOT / "docs/study.md").read_text())
    (_, script, folder), *commands = (shlex.split(command) for command, _ in steps)
    told = subprocess.check_output([sys.executable, ROOT / script, folder], cwd=tmp_path, text=True)
    assert "synthetic" in told and "arm[treated]" in told

    async with cluster(sorted((tmp_path / folder).glob("*.csv")), policy="strict") as running:
        for words, (_, shown) in zip(commands, steps[1:], strict=True):
            at = words.index("trial/*.csv")  # one running federation spares each command starting its own
            words[at : at + 3] = ["--dataset", "data", "--server-address", running.address]
            printed = await asyncio.to_thread(
                subprocess.check_output, [*UNPOOLED, *words[1:]], cwd=tmp_path, text=True
            )
            assert printed.replace("p0, p1, p2, p3", "east, north, south, west") == (
                shown or "wrote study.html\n"
            )
    page = (tmp_path / "study.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Parties",
        "Missing data",
        "Table 1",
        "Histograms",
        "Correlations",
    ]
    assert "[1] withheld: it would give away a count below 11" in page


def test_the_grammar_parses_to_the_sdks_types():
    for text, meaning in {
        "Preg.ended...37.wk": "Preg.ended...37.wk",
        "cp = 3, 4": Event("cp", ["3", "4"]),
        'income=<=50K,"a,b"': Event("income", ["<=50K", "a,b"]),
        '"a=b:c">=-1.5': Event("a=b:c", Range(-1.5)),
        "x=-1..2.5": Event("x", Range(-1, 2.5)),
        "num>0": Event("num", Range(5e-324)),
        "x<=1": Event("x", Range(high=math.nextafter(1, 2))),
        "age:40,60": Bins("age", [40, 60]),
    }.items():
        assert variable(text) == meaning
    assert picked(["x>=1", "x<2"], ["a,b", "c=1,2"]) == {
        "where": {"x": Range(1, 2)},
        "by": ["a", "b", Event("c", ["1", "2"])],
    }
    for where in (["x"], ["x>y"], ["=1"], ["x="], ["x>1 or 1"], ["x=1", "x=2"]):
        with pytest.raises(UsageError):
            picked(where, None)
    with pytest.raises(UsageError, match="a flag of their own"):
        picked(None, ["arm,age>=65"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


async def test_labels_stay_text_in_every_form():
    script, formula, name = "<script>x()</script>", "=1+1|[a](b)", '<img src="a" onerror="x()">'
    rng = np.random.default_rng(6)
    table = pd.DataFrame(
        {"arm": rng.choice([script, formula], 90), "kind": rng.choice([script, formula], 90)}
    )
    table[name], table["y"] = rng.normal(size=(2, 90))
    async with cluster([table]) as running:
        data = running.data
        report = await data.report("arm", title=script)
        results = [
            report.table1,
            report.histograms,
            report.correlation,
            await data.crosstab("arm", "kind"),
            await data.glm("y", ["arm", name]),
            await data.describe(by="arm"),
            await data.mean(0, by="arm"),
            await data.mean(by="arm"),
        ]
    for html in [report.html(), *(result._repr_html_() for result in results)]:
        page = Page(html)
        assert not page.names & {"script", "img", "src", "href", "onerror"}
        assert script in page.text or name in page.text
    assert Page(report._repr_html_()).names == {"iframe", "sandbox", "srcdoc", "style"}
    for result in results:
        assert not any(
            cell.startswith("=") for row in csv.reader(io.StringIO(result.as_grid().csv())) for cell in row
        )
        assert not re.search(r"(?<!\\)<|\]\(|1\|", result.grids()[0].markdown())
        assert len(result.to_pandas())


async def test_a_dask_cluster_gives_the_same_bits(tmp_path):
    rng = np.random.default_rng(7)
    table = pd.DataFrame(
        {"arm": rng.choice([*"ab"], 300), "x": rng.normal(size=300), "y": rng.integers(0, 2, 300)}
    )

    async def answers(**settings):
        async with cluster(dealt(table, 1), page_values=450, **settings) as running:
            data = running.data
            found = [await data.table1("arm"), await data.glm("y", ["arm", "x"], family="binomial")]
            return [*map(bits, [*found, await data.corr(), await data.histogram()])]

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    async with LocalCluster(
        n_workers=1, local_directory=str(tmp_path), asynchronous=True, **loopback
    ) as dask:
        assert await answers(dask_scheduler=dask.scheduler_address) == await answers()
