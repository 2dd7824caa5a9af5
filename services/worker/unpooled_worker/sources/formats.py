from .dense import DenseTable
from .delimited import read_delimited
from .streams import head
from .typed import read_parquet


class Shard:
    def __init__(self, source, emit):
        self._dense = DenseTable(source, emit)

    def add(self, job):
        if job.path.suffix == ".parquet":
            read_parquet(job, self._dense)
        else:
            read_delimited(job, head(job), self._dense)

    def finish(self, notes):
        return self._dense.finish(notes)
