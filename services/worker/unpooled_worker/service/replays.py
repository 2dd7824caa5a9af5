"""Keeps the tracker from asking an analyst's signed question a second time."""

import time

from unpooled.protocol.errors import AccessError
from unpooled.protocol.requests import Question

_MAX_NONCES = 1024  # more than the tracker lets wait, so only a replay is older than all of them


def require_recent(question: Question, days: int) -> None:
    if abs(question.time - time.time()) > days * 86400:
        age = "a day" if days == 1 else f"{days} days"
        raise AccessError(f"the request is over {age} old, or a clock is wrong")


class Asked:
    """One analyst's latest questions, whose times are all by that analyst's clock."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._forgotten = 0.0

    def admit(self, question: Question) -> None:
        require_recent(question, 1)
        if question.nonce in self._times or question.time <= self._forgotten:
            raise AccessError("the request is a replay, or the analyst's clock was put back")
        self._times[question.nonce] = question.time
        if len(self._times) > _MAX_NONCES:
            self._forgotten = max(self._forgotten, self._times.pop(next(iter(self._times))))
