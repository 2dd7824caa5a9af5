"""Times SystemDS 3.4.0 on the same CSV shards: a worker JVM for each, started anew for each operation."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from harness import free_port, started

EXPRESSIONS = {
    "univar": "univar(X=X, types=matrix(1, 1, ncol(X)))",
    "sum": "as.matrix(sum(X))",
    "sumsq": "as.matrix(sum(X^2))",
    "min": "as.matrix(min(X))",
    "max": "as.matrix(max(X))",
    "mean": "as.matrix(mean(X))",
    "var": "as.matrix(var(X))",
    "std": "as.matrix(sd(X))",
    "sum per column": "colSums(X)",
    "sumsq per column": "colSums(X^2)",
    "min per column": "colMins(X)",
    "max per column": "colMaxs(X)",
    "mean per column": "colMeans(X)",
    "var per column": "colVars(X)",
    "std per column": "colSds(X)",
    "sum per row": "rowSums(X)",
    "sumsq per row": "rowSums(X^2)",
    "min per row": "rowMins(X)",
    "max per row": "rowMaxs(X)",
    "mean per row": "rowMeans(X)",
    "var per row": "rowVars(X)",
    "std per row": "rowSds(X)",
}
# SystemDS reorders and merges work within a block of statements, and an empty loop ends a block.
_SCRIPT = """
X = federated(addresses=list({addresses}), ranges=list({corners}))
spent = 0
for (turn in 0:{most}) {{
  if (turn < 3 | spent < {budget}) {{
    before = time()
    while (FALSE) {{}}
    answer = {expression}
    while (FALSE) {{}}
    took = time() - before
    while (FALSE) {{}}
    print("took " + took + " " + sum(answer))
    if (turn > 0) {{ spent = spent + took }}
  }}
}}
print("finished")
"""


def available() -> bool:
    return find_spec("systemds") is not None


def _java(*arguments: str) -> list[str]:
    jar = Path(find_spec("systemds").origin).with_name("SystemDS.jar")
    options = ["-Xmx3g", "--add-modules=jdk.incubator.vector", "-cp", str(jar)]
    return ["java", *options, "org.apache.sysds.api.DMLScript", *arguments]


def timings(
    operation: str, shards: list[Path], shape: tuple[int, int], split: str, budget: float
) -> tuple[float, list[float]]:
    """Seconds from launch to the first result, and of each repeat. `shape` is one shard's."""
    folder, ports, addresses, corners = shards[0].parent / "systemds", [], [], []
    folder.mkdir(exist_ok=True)
    for rank, shard in enumerate(shards):
        link = folder / shard.name  # so that the description does not stand beside our own workers' files
        if not link.exists():
            os.link(shard, link)
        facts = {"data_type": "matrix", "format": "csv", "rows": shape[0], "cols": shape[1]}
        Path(f"{link}.mtd").write_text(json.dumps(facts))
        ports.append(free_port())
        addresses.append(f'"127.0.0.1:{ports[-1]}/{link}"')
        top, left = (rank * shape[0], 0) if split == "rows" else (0, rank * shape[1])
        corners.append(f"list({top}, {left}), list({top + shape[0]}, {left + shape[1]})")
    script = _SCRIPT.format(
        addresses=", ".join(addresses),
        corners=", ".join(corners),
        most=12 if operation == "univar" else 20000,  # univar leaks threads, and in the end fails for it
        budget=int(budget * 1e9),
        expression=EXPRESSIONS[operation],
    )
    (folder / "script.dml").write_text(script)
    quiet = {"cwd": folder, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        launch, first, seconds = time.perf_counter(), 0.0, []
        for port in ports:
            stack.enter_context(started(_java("-w", str(port)), {}, stdout=subprocess.DEVNULL, **quiet))
        while ports and time.perf_counter() < launch + 120:
            with suppress(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", ports[-1])).close()
                ports.pop()
            time.sleep(0.02)
        command = ["timeout", "600", *_java("-f", "script.dml", "-exec", "singlenode")]
        coordinator = stack.enter_context(started(command, {}, stdout=subprocess.PIPE, **quiet))
        stack.callback(coordinator.wait)
        stack.callback(coordinator.terminate)
        said = []
        for line in coordinator.stdout:
            said.append(line)
            if line.startswith("took "):
                first = first or time.perf_counter() - launch
                seconds.append(float(line.split()[1]) / 1e9)
            elif line.startswith("finished"):
                return first, seconds[1:]
    raise RuntimeError(f"SystemDS failed at {operation}:\n{''.join(said[:20])}")
