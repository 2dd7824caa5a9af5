"""A model's file: XGBoost's JSON for trees, and our own for a regression or a scorecard."""

import json
import os
from pathlib import Path

from unpooled.protocol.errors import UsageError

from .scorers import Scorer, scorer_of
from .xgboost_json import read_xgboost_model


def load_model(path: str | os.PathLike[str]) -> Scorer:
    """What `save` wrote, to `predict` with or to give to `evaluate`."""
    try:
        document = json.loads(text := Path(path).read_bytes())
        return read_xgboost_model(document) if "learner" in document else scorer_of(text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise UsageError(f"{path} is not a model that Unpooled wrote, or is of a later release") from None
