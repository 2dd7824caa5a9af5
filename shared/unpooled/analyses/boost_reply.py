"""The parties' answer to a request for boosted trees."""

from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Label

NODE_FIELDS = ("feature", "condition", "default_left", "weight", "gain", "cover")


class Ensemble(Model):
    """Heads a row of NODE_FIELDS for each node: round by round, class by class, and breadth first.

    A leaf has the feature -1, and its value as its condition.
    """

    rows: int
    features: list[str]
    numbers: list[int] | None  # the features' numbers in the model, where the columns have no names
    width: int  # of the matrix that the model reads
    categories: dict[str, list[Label]]
    withheld: dict[str, str]  # why a feature lacks some or all of its categories
    classes: list[Label]
    base_score: list[float]
    sets: list[list[int]]  # for each categorical split, the categories that go right
    history: dict[str, list[float]]
    resumed: int  # rounds that came from a checkpoint
