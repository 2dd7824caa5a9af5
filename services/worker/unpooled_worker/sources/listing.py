"""Which files a path stands for."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from unpooled.protocol.errors import DataError

# Hidden files, Spark's and Excel's markers, and what describes the data rather than holds it.
_NOT_DATA = re.compile(
    r"^[._]|^~\$|\.(mtd|toml|md|crc|sas7bcat|sas7bndx)$|^(readme(\.txt)?|thumbs\.db|desktop\.ini|lost\+found)$",
    re.I,
)
_DELTA_LOG = "_delta_log"


def sidecar(path: Path) -> Path:
    """Where SystemDS describes the matrix in `path`."""
    return Path(f"{path}.mtd")


def catalogue(path: Path) -> Path | None:
    """Where a SAS file's value labels are: under its own name, SAS's usual name, or the only one there."""
    found = {file.stem.lower(): file for file in path.parent.glob("*.[sS][aA][sS]7[bB][cC][aA][tT]")}
    found = {stem: file for stem, file in found.items() if not stem.startswith(".")}
    only = next(iter(found.values())) if len(found) == 1 else None
    return found.get(path.stem.lower()) or found.get("formats") or only


def is_delta(path: Path) -> bool:
    return os.path.isdir(path / _DELTA_LOG)


def watched_files(path: Path) -> list[Path]:
    """Every file that the rows depend on, as of now."""
    data, others = [], []
    for file in data_files(path):
        if is_delta(file):
            data += [file / _DELTA_LOG, *sorted(_matches(file / _DELTA_LOG, ("**",)))]
            others += sorted(_matches(file, ("**",)))
            continue
        data.append(file)
        if os.access(sidecar(file), os.F_OK):
            others.append(sidecar(file))
        if file.suffix.lower() in (".sas7bdat", ".xpt") and (labels := catalogue(file)):
            others.append(labels)
    return list(dict.fromkeys(data + others))


def data_files(path: Path) -> list[Path]:
    """The files and Delta tables that hold rows, in the order that they are read: part2 before part10."""
    if os.path.isfile(path) or is_delta(path):
        return [path]
    if os.path.exists(path) and not os.path.isdir(path):
        raise DataError(f"{path.name} is a pipe or a device; save the data as a file")
    root = _root(path)
    found = sorted(set(_matches(root, path.relative_to(root).parts or ("**",))), key=_natural_order)
    if not found:
        raise DataError(f"{path.name}: no such file, or no data file in it", f"looked at {path}")
    # These formats keep the files of deleted rows, and only their logs tell which those are.
    for folder in {above for file in found if file.suffix == ".parquet" for above in file.parents}:
        _refuse_other_tables(folder)
        if is_delta(folder):
            raise DataError("the path names files inside a Delta table; name the table's folder", str(folder))
    return found


def folders_between(path: Path, file: Path) -> list[Path]:
    """The folder of the source at `path`, then each one below it down to that of `file`."""
    root = _root(path)
    return [folder for folder in reversed(file.parents) if folder.is_relative_to(root)]


def partitions(path: Path, file: Path) -> dict[str, str | None]:
    """The columns that folders such as year=2024 give to `file`, as Hive and Spark write them."""
    named = (folder.name.partition("=") for folder in folders_between(path, file)[1:])
    return {
        unquote(name): None if value in ("", "__HIVE_DEFAULT_PARTITION__") else unquote(value)
        for name, sign, value in named
        if name and sign
    }


def _root(path: Path) -> Path:
    """A folder that exists is taken literally, even with brackets in its name."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))


def _matches(folder: Path, pattern: tuple[str, ...], above: tuple[str, ...] = ()) -> Iterator[Path]:
    """As `glob` finds them, except that `glob` passes over a folder that it cannot read."""
    first, rest = pattern[0], pattern[1:]
    if (real := os.path.realpath(folder)) in above:
        raise DataError("a link in the source leads back to a folder above it; remove the link", str(folder))
    if first == "**" and rest:
        yield from _matches(folder, rest, above)
    try:
        with os.scandir(folder) as entries:
            names = [e.name for e in entries if fnmatchcase(e.name, first) and not _NOT_DATA.search(e.name)]
        if "metadata" in names or os.path.isdir(folder / ".hoodie"):
            _refuse_other_tables(folder)
        for path in (folder / name for name in names):
            # Unlike those of os.path, these raise where the folder may be listed but not entered.
            if not path.is_dir():
                if path.exists() and not path.is_file() and not rest:
                    raise DataError(f"{path.name} is a pipe or a device; save the data as a file")
                if not rest or not path.exists():  # a dead link may have led to rows, so reading it fails
                    yield path
            elif not rest and is_delta(path):
                yield path
            elif first == "**" or rest:
                yield from _matches(path, pattern if first == "**" else rest, (*above, real))
    except OSError as error:
        # The name stays here, since that of a partition holds a value.
        failure = DataError(f"a folder of the source cannot be read: {error.strerror}", str(folder))
        failure.passing = True
        raise failure from None


def _refuse_other_tables(folder: Path) -> None:
    is_iceberg = os.path.isdir(folder / "metadata") and any(folder.glob("metadata/*.metadata.json*"))
    if is_iceberg or os.path.isdir(folder / ".hoodie"):
        cause = f"{'Iceberg' if is_iceberg else 'Hudi'} tables are not read"
        raise DataError(f"{cause}; export the current rows as Parquet or as a Delta table", str(folder))


def _natural_order(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)
