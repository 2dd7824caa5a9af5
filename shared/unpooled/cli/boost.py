"""The command that trains boosted trees."""

import os
from pathlib import Path
from typing import Any

from unpooled.cli.asking import analysis_flags, ask, names, show
from unpooled.cli.flags import flag, with_flags
from unpooled.cli.statistics import As, Files
from unpooled.protocol.errors import UsageError
from unpooled.protocol.requests import Boost

_PARAMETERS = {name: field for name, field in Boost.model_fields.items() if field.description}
_parameter_flags = [
    flag(
        name,
        str,
        f"{field.description} {f'Default: {field.default}.' * (field.default is not None)}",
        "Training",
    )
    for name, field in _PARAMETERS.items()
]


@analysis_flags
@with_flags(*_parameter_flags)
def boost(
    *files: Files,
    label: str,
    out: Path = Path("model.json"),
    columns: str | None = None,
    nominal: str | None = None,
    validation: str | None = None,
    eval_metric: str | None = None,
    format: As = "table",
    **options: Any,
) -> None:
    """Train boosted trees on the pooled rows, and write an XGBoost JSON model.

    Parameters
    ----------
    label
        The column to predict.
    out
        Where to write the model.
    columns
        The features, with commas between them; all the other columns unless set.
    nominal
        Numeric columns that hold categories, with commas between them.
    validation
        The dataset to measure on. With files, a file for each party, with commas between them.
    eval_metric
        rmse, logloss, auc, mlogloss or poisson-nloglik, with commas between them. The last one stops early.
    """
    asked = {name: value for name in _PARAMETERS if (value := options.pop(name, None)) is not None}
    held_out = {"validation": [*map(Path, names(validation) or [])]} if files and validation else {}
    asked |= {
        "columns": names(columns),
        "nominal": names(nominal) or (),
        "validation": "validation" if held_out else validation,
        "eval_metric": names(eval_metric) or (),
    }
    Boost.checked(dataset="data", label=label, **asked)
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise UsageError(f"--out: cannot write {out}")
    if out.exists() and any(
        path.exists() and out.samefile(path) for path in [*files, *held_out.get("validation", [])]
    ):
        raise UsageError(f"--out: {out} is one of the data files")
    model = ask(files, options, lambda data: data.boost(label, **asked), held_out)
    model.save(out)
    show(model, format)
