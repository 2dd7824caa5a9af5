"""A worker's part of an answer: JSON, and after it the values of its `Figures`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from unpooled.protocol.messages import Model


class Provenance(Model):
    """How an answer was released."""

    policy: str = "open"
    overview_made: str | None = None  # the time in UTC, if the answer is from the overview
    waived: tuple[str, ...] = ()
    study: str | None = None  # its id
    rules: str = ""  # in words, for a study's report
    near_earlier: bool = False  # some figures are rounded for resting on nearly the people of earlier ones
    from_rounded: tuple[str, ...] = ()  # the columns that a rounded model has predicted
    made_up: bool = False

    def __str__(self) -> str:
        made = self.overview_made and f"overview of {self.overview_made[:16].replace('T', ' ')} UTC"
        waived = (f"{name} waived" for name in self.waived)
        near = "rounded where its people are nearly those of an earlier analysis" * self.near_earlier
        inexact = (f"NOT EXACT since {name} is from a rounded model" for name in self.from_rounded)
        return ", ".join(filter(None, [self.policy, made, *waived, near, *inexact, "MADE UP" * self.made_up]))

    def to_dict(self) -> dict[str, Any]:
        return {"policy": self.policy} | self.model_dump(
            mode="json", exclude_defaults=True, exclude={"rules"}
        )


class Reply(Model):
    """Every number in it that depends on people's values is in a `Figures`."""

    recorded: ClassVar[bool] = True  # in the audit log, if it is small
    provenance: Provenance = Provenance.model_construct()
    joint: bool = True  # every party has this same reply, so only rank 0 sends it

    def pack(self) -> list[memoryview]:
        arrays: list[Any] = []
        text = self.model_dump_json(context=arrays).encode()
        text += b" " * (-len(text) % 8)
        # Every party signs these bytes, and processors differ in the bits of the NaN that they make.
        alike = (np.where(np.isnan(array), np.nan, array) if self.joint else array for _, array in arrays)
        values = (np.ascontiguousarray(array, "<f8").reshape(-1).view(np.uint8).data for array in alike)
        return [memoryview(len(text).to_bytes(8) + text), *values]

    @classmethod
    def unpack(cls, raw: memoryview) -> Self:
        end = 8 + int.from_bytes(raw[:8])
        return cls.model_validate_json(bytes(raw[8:end]), context=np.frombuffer(raw[end:], "<f8"))


@dataclass(frozen=True)
class Answered[R: Reply]:
    parties: list[str]
    replies: list[R]  # one, or each party's in rank order

    @property
    def reply(self) -> R:
        return self.replies[0]
