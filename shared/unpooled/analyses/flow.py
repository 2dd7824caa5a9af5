"""How many people each of a cohort's filters leaves."""

from dataclasses import KW_ONLY
from typing import Any

from unpooled.protocol.figures import Figures, cell_of, marked
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request
from unpooled.render.grid import Grid
from unpooled.render.result import Result

_FIGURES = ("people", "excluded", "rows")


class FlowReply(Reply):
    steps: list[str]
    counts: Figures  # the people left, those excluded, and the rows left: at the start, and after each step


class CohortFlow(Result):
    """`steps` has the start and then each filter, with its `people`, `excluded` and `rows`."""

    def __init__(self, answer: Answered[FlowReply]) -> None:
        self.parties, reply = answer.parties, answer.reply
        self.steps = [
            {"step": name} | marked(dict(zip(_FIGURES, reply.counts[:, at].cells(int), strict=True)))
            for at, name in enumerate(["all", *reply.steps])
        ]

    def _figures(self) -> dict[str, Any]:
        return {"parties": self.parties, "steps": self.steps}

    def _grids(self) -> list[Grid]:
        rows = [[step["step"], *(cell_of(step, key) for key in _FIGURES)] for step in self.steps]
        return [Grid(["step", *_FIGURES], rows, f"The cohort's flow at {', '.join(self.parties)}")]


class Flow(Request[FlowReply, CohortFlow]):
    """Count the people and rows that each successive filter leaves, for a paper's diagram."""

    kind, reply = "flow", FlowReply
    lets_out = "How many people and rows are left after each step."

    _: KW_ONLY
    from_dataset: bool = False  # start before the view's query, if that only takes people away

    @property
    def permission(self) -> str:
        return "describe"

    def result(self, answer: Answered[FlowReply]) -> CohortFlow:
        return CohortFlow(answer)
