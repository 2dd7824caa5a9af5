"""Folders of parts: partitions, Delta tables, and parts that would vanish."""

import gzip
import json
import os
from datetime import date, datetime

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch_helpers import handed
from reading_helpers import Loaded, refusal, save

from unpooled_worker.sources import Source, watched


def part(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), folder / name)
        return folder / name
    return save(folder, content, name)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_partition_folders_add_columns(tmp_path, suffix):
    root = tmp_path / "study=1"
    for x, folder in enumerate(
        ["year=2023/site=007", "year=2024/site=A%2FB", "year=2025/site=__HIVE_DEFAULT_PARTITION__"]
    ):
        part(root, f"{folder}/part.{suffix}", {"x": [x]} if suffix == "parquet" else f"x\n{x}\n")
    cells = {"x": [0, 1, 2], "year": [2023, 2024, 2025], "site": ["007", "A/B", None]}
    assert Loaded(root).cells == Loaded(root / "*/*/part*").cells == Loaded(root / "**/part*").cells == cells
    assert Loaded(root / "year=2024").cells == {"x": [1], "site": ["A/B"]}
    assert Loaded(root / f"year=2023/site=007/part.{suffix}").cells == {"x": [0]}


def test_a_delta_table_is_its_current_version(tmp_path):
    path = tmp_path / "my table"
    rows = pa.table({"id": range(6), "site": ["007", "a b", None] * 2, "day": [date(2024, 1, 31)] * 6})
    deltalake.write_deltalake(path, rows, partition_by=["site", "day"])
    before = watched(Source.at(path))
    deltalake.DeltaTable(path).delete("id >= 3")
    deltalake.write_deltalake(
        path,
        pa.table({"id": [9], "site": ["z"], "day": [date(2024, 2, 1)], "new": [1.5]}),
        mode="append",
        schema_mode="merge",
    )
    assert set(watched(Source.at(path))) > set(before)
    cells = handed(path)
    assert sorted(zip(cells["id"], cells["site"], cells["new"], strict=True)) == [
        (0, "007", None), (1, "a b", None), (2, None, None), (9, "z", 1.5)
    ]  # fmt: skip
    assert set(cells["day"]) == {date(2024, 1, 31), date(2024, 2, 1)}
    assert all(handed(path) == cells for _ in range(10)) and handed(tmp_path) == cells
    assert Loaded(path, leave_out=list(cells)).table.rows == 4
    for inside in path / "site=z", path / "**/*.parquet":
        assert "inside a Delta table" in str(refusal(inside))
    next(path.glob("site=z/*/*.parquet")).unlink()
    assert "damaged" in str(refusal(path))
    max(path.glob("_delta_log/*.json")).write_text("")
    assert "log is empty" in str(refusal(path))


def delta_log(path, protocol, fields, configuration, **added):
    schema = json.dumps(
        {"type": "struct", "fields": [{"nullable": True, "metadata": {}} | f for f in fields]}
    )
    described = {"id": "1", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    file = {"path": "p.parquet", "size": (path / "p.parquet").stat().st_size, "partitionValues": {}}
    actions = [
        {"protocol": protocol},
        {"metaData": described | {"schemaString": schema, "configuration": configuration}},
        {"add": file | {"modificationTime": 0, "dataChange": True} | added},
    ]
    part(path, f"_delta_log/{0:020}.json", "\n".join(map(json.dumps, actions)))


def test_delta_column_mapping(tmp_path):
    part(tmp_path, "p.parquet", {"col-1": [4, 5]})
    mapped = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    fields = [{"name": "age", "type": "long", "metadata": mapped}]
    delta_log(
        tmp_path, {"minReaderVersion": 2, "minWriterVersion": 5}, fields, {"delta.columnMapping.mode": "name"}
    )
    assert handed(tmp_path) == {"age": [4, 5]}


def test_delta_deletion_vectors(tmp_path):
    part(tmp_path, "p.parquet", {"n": range(30)})
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    # A bitmap of the rows 3, 4, 7, 11, 18 and 29, in Z85.
    vector = {"storageType": "i", "sizeInBytes": 44, "cardinality": 6}
    vector["pathOrInlineDv"] = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7} | features
    delta_log(
        tmp_path,
        protocol,
        [{"name": "n", "type": "long"}],
        {},
        deletionVector=vector,
        stats='{"numRecords":30}',
    )
    assert handed(tmp_path) == {"n": [n for n in range(30) if n not in (3, 4, 7, 11, 18, 29)]}


def test_delta_timestamps_as_spark_writes_them(tmp_path):
    table = pa.table({"end": [datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "p.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    delta_log(
        tmp_path, {"minReaderVersion": 1, "minWriterVersion": 2}, [{"name": "end", "type": "timestamp"}], {}
    )
    assert handed(tmp_path)["end"][0].date() == date(9999, 12, 31)


@pytest.mark.parametrize(
    ("name", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/log")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, marker):
    part(tmp_path, "t/data/p.parquet", {"x": [1]})
    part(tmp_path, f"t/{marker}", "{}")
    for path in tmp_path, tmp_path / "t", tmp_path / "t/data", tmp_path / "t/data/*.parquet":
        assert name in str(refusal(path))


@pytest.mark.parametrize(
    ("first", "second", "read"),
    [
        ("n,x\n1,1.5\n", "n;x\n1;3,250\n", [1.5, 3.25]),
        ("n,x\n1,1.500\n", "n;x\n1;3,25\n", [1.5, 3.25]),
        ("n;x\n1;1.5\n", "n;x\n1;2,5\n1;1,250\n", [1.5, 2.5, 1.25]),
        ("n\tx\n1\t1.250\n", "n\tx\n1\t2,5\n", None),
    ],
)
def test_each_file_has_its_own_decimal_mark(tmp_path, first, second, read):
    part(tmp_path, "a.csv", first)
    part(tmp_path, "b.csv", second)
    assert Loaded(tmp_path).cells.get("x") == read


def test_a_marker_matches_a_single(tmp_path):
    path = part(tmp_path, "a.parquet", {"x": pa.array([99.9, 1.5], pa.float32())})
    assert Loaded(path, missing=[99.9]).cells == {"x": [None, 1.5]}


def test_a_folder_that_cannot_be_read(tmp_path, monkeypatch):
    part(tmp_path, "id=1/a.csv", "x\n1\n")
    closed = part(tmp_path, "id=SECRET/a.csv", "x\n2\n").parent
    scandir = os.scandir

    def as_another_user(path):  # permissions do not bind root
        if path == closed:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    for path in tmp_path, tmp_path / "*/*.csv", tmp_path / "**/*.csv":
        error = refusal(path)
        assert "Permission denied" in str(error) and "SECRET" not in str(error) and "SECRET" in error.private
    assert Loaded(tmp_path / "id=1*/*.csv").table.rows == 1


def test_links_and_pipes_in_a_folder(tmp_path):
    part(tmp_path, "a.csv", "x\n1\n")
    for target, said in (tmp_path, "leads back"), (tmp_path / "unmounted", "No such file"):
        (tmp_path / "more").symlink_to(target)
        assert said in str(refusal(tmp_path))
        (tmp_path / "more").unlink()
    os.mkfifo(tmp_path / "more")
    assert "pipe" in str(refusal(tmp_path))


@pytest.mark.parametrize("name", ["part-1.parquet", "b.csv", "b.csv.gz", "b.xlsx", "b.sav", "b.svm", "b"])
def test_an_empty_part_is_an_error(tmp_path, name):
    part(tmp_path, "a.parquet", {"x": [1]})
    save(tmp_path, "", "_SUCCESS")
    path = save(tmp_path, "", name)
    assert str(refusal(tmp_path)).startswith(name) and str(refusal(path)).startswith(name)


@pytest.mark.parametrize("text", ["", "\n \r\n", "\ufeff", ",,\n"])
def test_text_with_no_cells_is_an_error(tmp_path, text):
    assert "is empty" in str(refusal(save(tmp_path, text)))


def test_spark_writes_empty_parts_of_text(tmp_path):
    part(tmp_path, "k=1/part-00000.csv", "")
    part(tmp_path, "k=1/part-00001.csv.gz", gzip.compress(b""))
    part(tmp_path, "k=1/part-00002.csv", "x\n1\n")
    assert "is empty" in str(refusal(tmp_path))
    save(tmp_path, "", "_SUCCESS")
    assert Loaded(tmp_path).cells == {"x": [1], "k": [1]}


@pytest.mark.parametrize(
    ("name", "content"), [("a.duckdb", b""), ("export", b"SQLite format 3\0" + bytes(99))]
)
def test_a_database_is_not_a_path(tmp_path, name, content):
    assert "url and a query" in str(refusal(save(tmp_path, content, name)))
