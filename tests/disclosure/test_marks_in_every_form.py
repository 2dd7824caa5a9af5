import csv
import io
import json

import pytest
from marks import dealt
from test_rules import study

from cluster import TRUSTING, cluster
from unpooled.render.grid import plain


def marks_in(value):
    if isinstance(value, dict):
        own = {key for key in ("withheld", "rounded") if value.get(key)}
        assert (
            ("withheld" in value) == ("rounded" in value)
            or "marks" in value
            or all(type(v) is str for v in value.values())
        )
        return own.union(*(marks_in(item) for key, item in value.items() if key != "withheld"))
    return set().union(*map(marks_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize(
    "ask",
    [
        lambda data: data.describe(columns=["smooth", "ward"]),
        lambda data: data.describe(columns="y", by="ward"),
        lambda data: data.mean(0, columns=["grade", "flag"]),
        lambda data: data.mean(columns="y", by="ward"),
        lambda data: data.mean(0, columns="y", by="ward"),
        lambda data: data.quantile([0, 0.5], columns="y"),
        lambda data: data.univar([1, 2], columns=["y", "grade"]),
        lambda data: data.table1("ward", columns=["y", "arm"]),
        lambda data: data.crosstab("arm", "ward"),
        lambda data: data.crosstab("ward", "arm"),
        lambda data: data.histogram(columns="smooth", bins=[0, 25, 50, 100]),
        lambda data: data.corr(columns=["y", "nearly", "outlier"]),
        lambda data: data.glm("y", "ward"),
    ],
)
async def test_each_form_marks_both_kinds_and_names_the_policy(ask):
    async with cluster(dealt(study()), policy=TRUSTING) as running:
        result = await ask(running.data)
    grids = result.grids()
    for text in (
        "".join(g.text() for g in grids),
        "".join(g.markdown() for g in grids),
        result._repr_html_(),
    ):
        assert "~ marks a rounded figure" in text and "] withheld: " in text and "Policy: strict" in text
        assert "secret" not in text
    rows = list(csv.DictReader(io.StringIO(result.as_grid().csv())))
    assert {row["policy"] for row in rows} == {"strict"} and "withheld: " in str(rows)
    assert any(row["rounded"] for row in rows)
    assert all(row[head] for row in rows for head in filter(None, row["rounded"].split("; ")))
    as_json = json.loads(json.dumps(plain(result.to_dict()), allow_nan=False))
    assert as_json["policy"] == "strict" and marks_in(as_json) == {"withheld", "rounded"}
    frame = result.to_pandas()
    assert frame.attrs["policy"] == "strict" and frame.attrs["rounded"] and frame.attrs["withheld"]
    assert "rounded" in repr(frame) and "withheld" in repr(frame)


async def test_the_report_marks_them_too_and_needs_no_trust_without_groups():
    async with cluster(dealt(study()), policy=TRUSTING) as running:
        page = (await running.data.report("arm")).html()
    assert all(text in page for text in ("Policy: strict", "~ marks a rounded", "(others)", "withheld: "))
    async with cluster(dealt(study()), policy="strict") as running:
        overview = (await running.data.report()).html()
    assert "overview of 20" in overview and "The overview has no correlations" in overview
    assert "secret" not in page + overview
