"""Sets up .venv with nothing but Python, then runs `unpooled ARGUMENTS`, or `install`, `test` or `lint`."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The last XGBoost that trains as a federated client. Its own requirements would bring a GPU library.
PEER = ["--no-deps", "xgboost==3.2.0"]
OTHER_PEERS = ["2.1.4", "3.0.5", "3.4.1"]  # which must predict alike from our models


def install(extras: str) -> None:
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt", "run.py"))
    done = HOME / f"installed-{hashlib.sha256(recipe + extras.encode()).hexdigest()[:12]}"
    if done.exists():
        return
    print(f"Installing into {HOME} ...", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "-c", "constraints.txt", "-e", f".{extras}"], cwd=ROOT, check=True)
    precompiling = subprocess.Popen([PYTHON, "-m", "unpooled_worker.precompile"])
    if extras and sys.platform == "linux":
        subprocess.run([*pip, *PEER], check=True)
        for version in OTHER_PEERS:
            target = ["--no-deps", "--upgrade", "--target", HOME / "xgboost" / version]
            subprocess.run([*pip, *target, f"xgboost-cpu=={version}"], check=True)
    if precompiling.wait():
        sys.exit(precompiling.returncode)
    done.touch()


def main(command: str = "--help", *arguments: str) -> None:
    if command not in ("install", "test", "lint"):
        install("")
        subprocess.run([PYTHON.with_name("unpooled"), command, *arguments], check=True)
        return
    install("[test,lint]")
    steps = {
        "install": [],
        "test": [["python", "-m", "unpooled_worker.precompile"], ["pytest", "-q", "-n", "3", *arguments]],
        "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports", "--no-cache"]],
    }
    # The tests run side by side, so a library's own threads would only spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    for tool, *flags in steps[command]:
        subprocess.run([PYTHON.with_name(tool), *flags], cwd=ROOT, check=True)


if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036
        sys.exit("Unpooled needs Python 3.15 or later")
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
