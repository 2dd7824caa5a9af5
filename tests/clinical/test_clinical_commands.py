"""The commands' grammar, and how results are shown."""

import csv
import io
import math
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from clinical_helpers import bits, dealt
from distributed import LocalCluster

from cluster import cluster
from unpooled import Bins, Event, Range, UsageError
from unpooled.protocol.spellings import conditions, variable, variables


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
    assert conditions(["x>=1", "x<2"]) == {"x": Range(1, 2)}
    assert variables(["a,b", "c=1,2"]) == ["a", "b", Event("c", ["1", "2"])]
    for where in (["x"], ["x>y"], ["=1"], ["x="], ["x>1 or 1"], ["x=1", "x=2"]):
        with pytest.raises(UsageError):
            conditions(where)
    with pytest.raises(UsageError, match="a flag of their own"):
        variables(["arm,age>=65"])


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
            found += [await data.corr(), await data.histogram()]
            return [*map(bits, [*found, await data.describe(by="arm", where={"x": Range(0)})])]

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    async with LocalCluster(
        n_workers=1, local_directory=str(tmp_path), asynchronous=True, **loopback
    ) as dask:
        assert await answers(dask_scheduler=dask.scheduler_address) == await answers()
