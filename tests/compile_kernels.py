"""Fills numba's cache once, or else each process that the tests start would compile the same kernels."""

from importlib import import_module
from pathlib import Path

import unpooled_worker

if __name__ == "__main__":
    package = Path(unpooled_worker.__file__).parent
    for path in sorted(package.rglob("*.py")):
        if "@kernel(" in path.read_text():
            import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
