"""The `inspect` command."""

import json

import pytest
from reading_helpers import describe, save

from unpooled.protocol.errors import DataError
from unpooled_worker.cli.inspection import inspect


def report(capsys, path):
    inspect(path, format="json")
    return json.loads(capsys.readouterr().out)


def test_json(tmp_path, capsys):
    found = report(capsys, save(tmp_path, "x;ward\n1,5;North\n;\n;South\ninf;North\n"))
    assert (found["rows"], found["notes"]["empty rows skipped"], found["notes"]["decimal mark"]) == (
        3,
        "1",
        "comma",
    )
    x, ward = found["columns"].values()
    assert x.pop("value_type") == "float"
    assert x == {"holds": "numbers", "type": "scale", "count": 2, "missing": 1, "min": 1.5, "max": "inf"}
    assert (ward["type"], ward["categories"], ward["first_labels"]) == ("nominal", 2, ["North", "South"])


@pytest.mark.parametrize(
    ("stated", "ids"), [({}, ["PatientID", "key"]), ({"person": False}, []), ({"person": "key"}, None)]
)
def test_a_repeated_id_is_pointed_out(tmp_path, capsys, stated, ids):
    rows = "".join(
        f"{row % 50},k{row // 3},{row},{row * 7 % 40},2024-01-{row % 9 + 1:02}\n" for row in range(90)
    )
    found = report(capsys, describe(save(tmp_path, "PatientID,key,visit_id,age,day\n" + rows), **stated))
    assert found.get("repeated_ids") == ids and found.get("people") == (30 if ids is None else None)
    assert [found["columns"]["day"][key] for key in ("type", "min")] == ["date", "2024-01-01"]


def test_a_faulty_column_is_shown_with_the_others(tmp_path, capsys):
    with pytest.raises(DataError, match="column 'crp', line 3"):
        inspect(save(tmp_path, "age,crp\n40,7\n50,<5\n60,9\n"))
    assert "40 to 60" in capsys.readouterr().out


def test_absent_entries_count_as_zeros(tmp_path, capsys):
    columns = report(capsys, save(tmp_path, "1 2:5 3:0\n2\n"))["columns"]
    assert [(c["count"], c["min"], c["max"]) for c in columns.values()] == [
        (2, 1, 2),
        (2, 0, 0),
        (2, 0, 5),
        (2, 0, 0),
    ]


def test_the_table_fits_and_shows_text_literally(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    inspect(save(tmp_path, f"[red]a[/red],:smile:,{'long' * 30}\n1,\x1b[2Jx,2\n"))
    shown = capsys.readouterr().out
    assert "[red]a[/red]" in shown and ":smile:" in shown and "\\x1b[2Jx" in shown
    assert "\x1b" not in shown and max(map(len, shown.splitlines())) <= 80
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_a_block_must_have_its_stated_size(tmp_path):
    with pytest.raises(DataError, match="it has 1 rows"):
        inspect(describe(save(tmp_path, "1\n"), split="blocks", rows=[0, 2], columns=[0, 1]))
