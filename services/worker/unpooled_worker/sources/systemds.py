"""The `.mtd` file in which SystemDS describes a matrix."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from unpooled.protocol.errors import DataError, explain

from .delimited import read_delimited
from .dense import DenseTable
from .job import Job
from .listing import sidecar
from .streams import head


class Metadata(BaseModel):
    data_type: Literal["matrix", "frame"] = "matrix"
    format: Literal["csv", "text", "mm", "libsvm"] = "text"
    # SystemDS writes -1 for what it does not know.
    rows: int = -1
    cols: int = -1
    nnz: int = -1
    header: bool = False
    sep: str = Field(",", pattern=r"^[\t !#-/:-@\[-`{-~]$")
    fill: bool = True
    default: float = 0.0
    na_strings: tuple[str, ...] = Field((), alias="naStrings")

    @classmethod
    def beside(cls, job: Job) -> Metadata:
        path = sidecar(job.path)
        with replace(job, path=path).reading():
            try:
                return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
            except ValidationError as error:
                raise DataError(f"{path.name}: {explain(error)}") from None

    def shape(self, job: Job) -> tuple[int, int]:
        if self.rows < 0 or self.cols < 0:
            raise job.error("an i-j-v file does not give its shape; add rows and cols to its .mtd file")
        return self.rows, self.cols

    def read_csv(self, job: Job, table: DenseTable) -> None:
        """What the source's TOML file states wins over the description."""
        source = job.source
        settings = {"header": self.header, "separator": self.sep, "decimal": ".", "skip_lines": 0}
        settings = {key: value for key, value in settings.items() if getattr(source, key) is None}
        # Every line of a matrix is a row, even an empty one, as in a split by columns.
        always = {"missing": source.missing + self.na_strings, "split": "columns"}
        source = source.model_copy(update=settings | always)
        job = replace(job, source=source)
        fills = self.data_type == "matrix" and self.fill and "" not in source.missing
        if fills:
            job.note("empty cells", f"read as {self.default:g}, as SystemDS reads them")
        before = table.rows
        width = read_delimited(job, head(job), table, self.default if fills else None)
        for what, stated, found in ("rows", self.rows, table.rows - before), ("columns", self.cols, width):
            if stated not in (-1, found) and source.last_line is None:
                raise job.error(f"its .mtd file states {stated:,} {what}, but it has {found:,}; correct one")
