"""Delta tables, in their current version."""

import pyarrow as pa

from .dense import DenseTable
from .job import Job
from .listing import is_delta
from .typed import Batches, batch_rows, feed


def read_delta(job: Job, table: DenseTable) -> None:
    if not is_delta(job.path):
        raise job.error("it is not a Delta table; name the folder that holds _delta_log")
    deltalake = job.library("deltalake", "delta")
    with job.reading():
        # The library takes an empty commit for one that changed nothing.
        if not all(commit.stat().st_size for commit in job.path.glob("_delta_log/[0-9]*.json")):
            raise job.error("a file of its log is empty; copy the table again")
        delta = deltalake.DeltaTable(job.path)
        schema = pa.schema(delta.schema().to_arrow())
        total = max(1, delta.count())
    job.note("version", str(delta.version()))

    def batches(kept: list[int]) -> Batches:
        wanted, done = [schema.names[at] for at in kept], 0
        # With one partition, the rows come in the same order each time.
        settings = {"target_partitions": 1, "batch_size": batch_rows(len(kept))}
        config = {f"datafusion.execution.{key}": str(value) for key, value in settings.items()}
        for batch in map(pa.record_batch, delta.scan(wanted or schema.names[:1], session_config=config)):
            done += batch.num_rows
            yield batch.select(wanted), done / total

    feed(job, table, schema.names, len(schema), batches)
