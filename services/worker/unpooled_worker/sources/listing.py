"""Which files a path stands for."""

import glob
import os
import re
from pathlib import Path

from unpooled.protocol.errors import DataError

# Hidden files, Spark's and Excel's markers, and what describes the data rather than holds it.
_NOT_DATA = re.compile(r"^[._]|^~\$|\.(mtd|toml|md|crc)$|^(readme(\.txt)?|thumbs\.db|desktop\.ini)$", re.I)


def sidecar(path: Path) -> Path:
    """Where SystemDS describes the matrix in `path`."""
    return Path(f"{path}.mtd")


def watched_files(path: Path) -> list[Path]:
    """Every file that the rows depend on, as of now."""
    data = data_files(path)
    return data + [sidecar(file) for file in data if os.access(f"{file}.mtd", os.F_OK)]


def data_files(path: Path) -> list[Path]:
    """The files that hold rows, in the order that they are read: part2 before part10."""
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        root, pattern = path, "**"
    elif os.path.exists(path):
        raise DataError(f"{path.name} is a pipe or a device; save the data as a file")
    else:
        # A folder that exists is taken literally, even with brackets in its name.
        root = next(parent for parent in path.parents if os.path.isdir(parent))
        pattern = str(path.relative_to(root))
    found = [
        root / name
        for name in sorted(glob.glob(pattern, root_dir=root, recursive=True), key=_natural_order)
        if not any(map(_NOT_DATA.search, Path(name).parts)) and not os.path.isdir(root / name)
    ]
    if not found:
        raise DataError(f"{path.name}: no such file, or no data file in it", f"looked at {path}")
    return found


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
