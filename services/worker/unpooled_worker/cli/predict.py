"""`unpooled predict`: a model's predictions for a file of one's own."""

import sys
import tempfile
from pathlib import Path

lazy import numpy as np
lazy import pyarrow as pa

from unpooled.protocol.errors import DataError, UsageError
lazy from unpooled.render.grid import Grid
lazy from unpooled.scoring.files import load_model
lazy from unpooled_worker.sources import Source
lazy from unpooled_worker.sources.blocks import Decoder, arrow_type
lazy from unpooled_worker.storage.arrow_pages import batches_of
lazy from unpooled_worker.tables.survey import loaded


def predict(model: Path, file: Path, /, *, keep: str = "", out: Path | None = None) -> None:
    """Write a model's prediction for each row of a file, as CSV. Nothing is sent.

    Parameters
    ----------
    model
        The JSON file of boosted trees, a regression or a scorecard.
    file
        A data file, a folder, a glob, or a TOML file that describes one.
    keep
        Columns to copy beside the predictions, such as an id, with commas between them.
    out
        The file to write; unless set, standard output.
    """
    scorer, kept = load_model(model), [name.strip() for name in keep.split(",") if name.strip()]
    if out and out.exists() and any(path.exists() and out.samefile(path) for path in (model, file)):
        raise UsageError(f"--out: {out} is the model or the data")
    source = Source.at(file).model_copy(update={"person": None})  # which keeps the rows in order
    with tempfile.TemporaryDirectory(prefix="unpooled-") as folder:
        shard = loaded(source, Path(folder), 1, lambda _: None)
        columns = {column.name: column for column in shard.table.columns}
        for name in {*kept} - columns.keys():
            raise UsageError(f"--keep: {file.name} has no column {name!r}")
        needed = scorer.model_dump_json(exclude={"packed"}).casefold()
        for column in (
            column for name, column in columns.items() if column.fault and name.casefold() in needed
        ):
            raise DataError(str(column.fault))
        decoders = [Decoder(column, arrow_type(column.holds, column.digits)) for column in columns.values()]
        classes = getattr(scorer, "classes", [])
        heads, rows = [], list[list[object]]()
        for batch in (
            batch for page in shard.pages.each(lambda *_: None) for batch in batches_of(page, decoders)
        ):
            frame = pa.table(batch.columns, [*columns])
            predicted = np.reshape(scorer.predict(frame), (frame.num_rows, -1))
            heads = ["predicted"] if predicted.shape[1] == 1 else [f"predicted {label}" for label in classes]
            copies = [frame[name].cast(pa.string()).to_pylist() for name in kept]
            rows += map(list, zip(*copies, *predicted.T.tolist(), strict=True))
    text = Grid([*kept, *heads], rows).csv().encode() + b"\n"  # type: ignore[arg-type]
    try:
        out.write_bytes(text) if out else sys.stdout.buffer.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {out or 'the predictions'}: {error.strerror}") from None
