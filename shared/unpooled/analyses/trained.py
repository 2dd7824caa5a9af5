"""What the result of any model can do with new rows."""

from collections.abc import Callable
from typing import Any

from unpooled.protocol.errors import PolicyError, UsageError
from unpooled.render.result import Result
lazy from unpooled.scoring.scorers import Scorer


class Trained(Result):
    @property
    def scorer(self) -> Scorer:
        raise NotImplementedError

    @property
    def predicts(self) -> bool:
        """Not if a part of it is withheld, for example."""
        try:
            return bool(self.scorer)
        except PolicyError, UsageError:
            return False

    def predict(self, frame: Any) -> Any:
        """For each row of a data frame of your own: a mean, or the probability of the event or of
        each class.
        """
        return self.scorer.predict(frame)

    def to_json(self) -> str:
        """For `unpooled.load_model`, `unpooled predict` and `unpooled evaluate`."""
        return self.scorer.model_dump_json()

    def _files(self) -> dict[str, Callable[[], str | bytes]]:
        return super()._files() | {".json": self.to_json}
