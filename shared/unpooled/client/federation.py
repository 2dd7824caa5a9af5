"""An analyst's connection to a federation."""

import asyncio
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import ValidationError

from unpooled.analyses.trained import Trained
from unpooled.client.dataset import AskedWith, Dataset
from unpooled.client.launching import Launched
from unpooled.protocol.errors import (
    AccessError,
    DataError,
    LimitError,
    LinkError,
    PeerError,
    UsageError,
    explain,
)
from unpooled.protocol.messages import Answer, Ask, AskStatus, Progress, Signed, Status
from unpooled.protocol.requests import OnProgress, Question, Request
from unpooled.protocol.views import View
from unpooled.security.envelopes import Recipient, SignedAnswer, open_answer
from unpooled.security.identity import Credentials
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS, ClientSettings
from unpooled.transport.dial import Line, dial
from unpooled.transport.link import FRAME_LIMIT, Link, checked
from unpooled.transport.status import ask_status
lazy from unpooled.client.studies import Studies

_MAX_BYTES_ON_LOOP = 1 << 18
_ATTEMPTS = 3
_MAX_REMEMBERED = 1000
_MAX_AT_ONCE = 64  # more wait here, in turn, instead of being refused by the tracker


@dataclass
class Cost:
    """What all the requests of one kind took."""

    count: int = 0
    seconds: float = 0.0
    rounds: int = 0
    bytes_by_party: Counter[str] = field(default_factory=Counter)  # to and from each worker

    @property
    def bytes(self) -> int:
        return self.bytes_by_party.total()


class Federation:
    """Safe to use from several tasks at once. It dials again if the tracker restarts."""

    def __init__(
        self, settings: ClientSettings, progress: OnProgress | None, local: Launched | None = None
    ) -> None:
        self._local = local
        self.approve: Callable[[str], None] | None = local.approve if local else None
        self.asked: deque[Any] = deque(maxlen=_MAX_REMEMBERED)  # for a study of what was asked
        self.stats: dict[str, Cost] = {}
        self._settings, self.progress = settings, progress or (lambda _: None)
        self._credentials: Credentials | None = None
        self._line: Line | None = None
        self._dialling: asyncio.Task[Line] | None = None
        self._turns = asyncio.Semaphore(_MAX_AT_ONCE)
        self._spare: tuple[Link, float] | None = None
        self._closed = False
        self._recipient = Recipient()

    @property
    def studies(self) -> Studies:
        return Studies(self)

    @property
    def analyst(self) -> str | None:
        return self._credentials.member.name if self._credentials else None

    @property
    def authority(self) -> str | None:
        """Its certificate."""
        roots = self._credentials.trust.authorities if self._credentials else []
        return "".join(root.public_bytes(Encoding.PEM).decode() for root in roots) or None

    def beside(self, local: Launched) -> AbstractAsyncContextManager[Federation]:
        return connected(local.settings, self.progress, local)

    async def status(self, wait: bool = False, parties: Sequence[str] | None = None) -> Status:
        """The parties as they are or, with `wait`, once all are connected, or those named."""
        timeout, named = self._settings.timeout, _named(parties)
        return await self._persist(
            lambda line: ask_status(line, wait=wait, parties=named, timeout=timeout, progress=self.progress)
        )

    async def dataset(self, name: str, parties: Sequence[str] | None = None) -> Dataset:
        """Waits for every party, or for those named, and checks that each serves this name."""
        members, named = (await self.status(True, parties)).parties, _named(parties)
        asked = [party for party in members if not named or party.name in named]
        if lacking := [str(party.name) for party in asked if name not in party.datasets]:
            common = set.intersection(*(set(party.datasets) for party in asked))
            served = ", ".join(map(repr, sorted(common))) or "no dataset in common"
            raise DataError(
                f"the dataset {name!r} is not served by {', '.join(lacking)}; the parties serve {served}"
            )
        return Dataset(self, name, parties=named)

    def sql(self, query: str, parties: Sequence[str] | None = None) -> Dataset:
        """The result of a SELECT that each party runs on its own datasets. Nothing is asked yet."""
        view = View.of_query(query)
        return Dataset(self, view.tables[0], view, _named(parties))

    async def ask[T](self, dataset: Dataset, request: Request[Any, T], beside: AskedWith | None = None) -> T:
        beside = beside or AskedWith()
        asked: list[Any] = [dataset.name, dataset.view, request, beside.others, None]
        self.asked.append(asked)
        if self._local and beside.model:
            await asyncio.to_thread(self._local.keep, beside.model)
        question: dict[str, Any] = {"kind": request.kind, "dataset": dataset.name, "view": dataset.view}
        question |= {"parameters": request.parameters(), "parties": dataset.parties, "others": beside.others}
        send = partial(self.send, request.title, None, request.progress, **question)
        for _ in range(request.attempts - 1):
            with suppress(PeerError):
                answer = await send()
                break
        else:
            answer = await send()
        read = partial(request.read, answer.parties, answer.replies)
        small = sum(map(len, answer.replies)) < _MAX_BYTES_ON_LOOP
        result = read() if small else await asyncio.to_thread(read)
        asked[-1] = result if isinstance(result, Trained) else None
        return result

    async def send(
        self, title: str, subject: str | None = None, progress: OnProgress | None = None, /, **question: Any
    ) -> SignedAnswer:
        """With a `subject`, it is for one party, and the answer has no replies if that one is away."""
        start, progress = time.perf_counter(), progress or self.progress
        text, head, whole = await self._persist(lambda line: self._send(line, question, subject, progress))
        cost = self.stats.setdefault(title, Cost())
        cost.count += 1
        cost.seconds += time.perf_counter() - start
        cost.rounds += head.rounds
        cost.bytes_by_party.update(dict(zip(head.parties, head.bytes_by_party, strict=True)))
        if subject is not None and not head.sizes:
            return SignedAnswer(question=text, parties=[], statements=[], replies=[])
        envelopes = [whole[begin:end] for begin, end in pairwise(accumulate(head.sizes, initial=0))]
        opening = partial(open_answer, envelopes, self._recipient, text, self._credentials)
        answer = opening() if len(whole) < _MAX_BYTES_ON_LOOP else await asyncio.to_thread(opening)
        if (named := question.get("parties")) and {*named} != {*answer.parties}:
            raise AccessError(f"the answer is from {', '.join(answer.parties)}, who are not those asked")
        return answer

    async def _send(
        self, line: Line, question: dict[str, Any], subject: str | None, progress: OnProgress
    ) -> tuple[str, Answer, memoryview]:
        fresh = {"reply_key": self._recipient.public_key, "nonce": secrets.token_hex(16), "time": time.time()}
        text = (asked := Question(**question | fresh)).model_dump_json()
        if len(text) > FRAME_LIMIT // 2:
            raise LimitError(
                f"a request of {len(text):,} characters is past the limit of {FRAME_LIMIT // 2:,}"
            )
        signed = self._credentials.sign(text) if self._credentials else Signed(text=text)
        # The tracker's own timeout names the culprit, so it goes first.
        patience = (self._settings.timeout or BUSY_SECONDS) + 10
        link = self._take_spare(line) or await line.call("Ask")
        try:
            await link.send(
                Ask(request=signed, timeout=self._settings.timeout, parties=asked.parties, subject=subject)
            )
            while isinstance((frame := await link.receive(patience))[0], Progress):
                progress(frame[0])
            answer = checked(frame[0], Answer)
            parts = await _receive_parts(link, sum(answer.sizes), frame[1], patience)
        except BaseException:
            link.pipe.close()
            raise
        if self._spare:
            self._spare[0].pipe.close()
        self._spare = link, time.monotonic()
        return text, answer, parts

    def _take_spare(self, line: Line) -> Link | None:
        """The last request's call, unless the tracker may be about to end it."""
        spare, self._spare = self._spare, None
        if spare is None:
            return None
        link, since = spare
        if link.pipe.connection is line.connection and time.monotonic() - since < ABSENT_SECONDS / 2:
            return link
        link.pipe.close()
        return None

    async def _persist[T](self, attempt: Callable[[Line], Awaitable[T]]) -> T:
        try:
            return await self._repeat(attempt)
        except LinkError:
            if self._local is None:
                raise
            raise await self._local.why_lost() from None

    async def _repeat[T](self, attempt: Callable[[Line], Awaitable[T]]) -> T:
        """A request changes nothing, so one whose link broke can be asked again."""
        async with self._turns:
            for _ in range(_ATTEMPTS - 1):
                line = await self._connected()
                try:
                    return await attempt(line)
                except LinkError:
                    continue
            return await attempt(await self._connected())

    async def _connected(self) -> Line:
        """All who wait share one attempt, and so one deadline."""
        if not self._closed:
            if self._line and not self._line.connection.transport.is_closing():
                return self._line
            if self._dialling is None or self._dialling.done():
                self._dialling = asyncio.create_task(self._dial())
                self._dialling.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([dialling := self._dialling])
            if not self._closed:
                return dialling.result()
        raise UsageError("this federation is closed: use it inside its `with` block, and before `close()`")

    async def _dial(self) -> Line:
        if self._settings.uses_tls:
            self._credentials = Credentials.of(self._settings)
        self._line = await dial(self._settings, again=self._line is not None)
        return self._line

    def _close(self) -> None:
        self._closed = True
        if self._dialling:
            self._dialling.cancel()
        if self._line:
            self._line.close()


def _named(parties: Sequence[str] | None) -> tuple[str, ...] | None:
    try:
        return AskStatus.model_validate({"parties": parties}).parties
    except ValidationError as error:
        raise UsageError(explain(error)) from None


async def _receive_parts(link: Link, size: int, chunk: memoryview, patience: float) -> memoryview:
    whole, filled = np.empty(size, np.uint8).data, len(chunk)
    whole[:filled] = chunk
    while filled < len(whole):
        chunk = (await link.receive(patience))[1]
        whole[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return whole


@asynccontextmanager
async def connected(
    settings: ClientSettings, progress: OnProgress | None, local: Launched | None = None
) -> AsyncIterator[Federation]:
    federation = Federation(settings, progress, local)
    try:
        await federation._connected()
        yield federation
    finally:
        federation._close()


@asynccontextmanager
async def connect(*, progress: OnProgress | None = None, **settings: Any) -> AsyncIterator[Federation]:
    """Reach a running federation. Keywords such as `server_address=` win over the FEDERATED_* variables."""
    async with connected(ClientSettings.load(**settings), progress) as federation:
        yield federation
