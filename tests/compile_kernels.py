"""Fills numba's cache once, or else each process that the tests start would compile the same kernels."""

from importlib import import_module
from pathlib import Path

import unpooled
import unpooled_worker

if __name__ == "__main__":
    for package in (Path(module.__file__).parent for module in (unpooled, unpooled_worker)):
        for path in sorted(package.rglob("*.py")):
            if "@kernel(" in path.read_text():
                import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
