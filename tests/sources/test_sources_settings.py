"""Finding a source's files, and its TOML file."""

import pickle

import pytest
from reading_helpers import Loaded, describe, refusal, save

from unpooled.protocol.errors import DataError, SettingsError
from unpooled_worker.sources import Source, read, watched


def test_a_toml_file_states_a_block(tmp_path):
    path = save(tmp_path, "1\n")
    source = Source.at(describe(path, version=1, split="blocks", rows=[0, 1], columns=[2, 3]))
    assert (source.split, source.row_range, source.column_range) == ("blocks", (0, 1), (2, 3))
    assert watched(source) == [path]
    copy = pickle.loads(pickle.dumps(source))
    assert {copy} == {source} and copy.model_dump_json() == source.model_dump_json()


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        ({"seperator": ";"}, "unknown key 'seperator'"),
        ({"version": 2}, "version"),
        ({"types": {"a": "float"}}, "types.a"),
        ({"separator": ";;"}, "separator"),
        ({"encoding": "klingon"}, "encoding"),
        ({"split": "blocks", "rows": [0, 1]}, "needs columns"),
        ({"rows": [0, 1]}, "only for"),
        ({"split": "blocks", "rows": [2, 1], "columns": [0, 1]}, "start at most stop"),
    ],
)
def test_bad_settings_are_named(tmp_path, stated, said):
    with pytest.raises(SettingsError, match=said):
        Source.at(describe(tmp_path / "data.csv", **stated))


def test_a_toml_file_that_is_absent_or_malformed(tmp_path):
    for path in tmp_path / "absent.toml", save(tmp_path, "path = ", "bad.toml"):
        with pytest.raises(SettingsError, match=path.name):
            Source.at(path)


def test_files_are_looked_up_anew(tmp_path):
    folder = tmp_path / "export [2]"
    folder.mkdir()
    for source in Source.at(folder), Source.at(folder / "*.csv"), Source.at(folder / "p2.csv"):
        with pytest.raises(DataError, match="no such file"):
            watched(source)
    names = ["p2.csv", "p10.csv", "p2.csv.mtd", "_SUCCESS", ".hidden.csv", "README.md"]
    paths = [save(folder, "", name) for name in names]
    assert watched(Source.at(folder)) == watched(Source.at(folder / "p*")) == paths[:3]
    assert watched(source) == [paths[0], paths[2]]


def test_a_folder_is_one_table(tmp_path):
    save(tmp_path, "age,ward\n1.5,North\n", "1.csv")
    save(tmp_path, "age,ward\n", "2.csv")
    save(tmp_path, "WARD;Age\nSouth;2\nNorth;3\n", "3.csv")
    assert Loaded(tmp_path).cells == {"age": [1.5, 2, 3], "ward": ["North", "South", "North"]}
    shares = []
    read(Source.at(tmp_path), lambda block: None, {}, block_values=10, threads=1, progress=shares.append)
    assert shares == sorted(shares) and shares[-1] == 1
    save(tmp_path, "age\n1\n", "4.csv")
    assert "1.csv has this column, but 4.csv lacks it" in str(Loaded(tmp_path).faults["ward"])
    save(tmp_path, "1 1:1\n", "4.csv")
    assert "cannot be one table" in str(refusal(tmp_path))
