"""The same API without `await`, for scripts and notebooks.

The asynchronous objects live on a loop in a thread of their own, so a connection lasts from one notebook
cell to the next. Their methods are wrapped as they are looked up; none is written again here.
"""

import inspect
import weakref
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import wraps
from typing import Any, Self

from unpooled.bridge import LoopThread
from unpooled.client import federation
from unpooled.client import local as local_federation
from unpooled.client.dataset import Dataset
from unpooled.client.studies import Studies
from unpooled.protocol.errors import UnpooledError, UsageError


class _Session:
    """It ends with `close`, when nothing refers to it any more, or when the program does."""

    def __init__(self) -> None:
        self.bridge, self.stack = LoopThread("unpooled"), AsyncExitStack()
        self.close = weakref.finalize(self, _end, self.bridge, self.stack)

    def wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        if not self.close.alive:
            work.close()
            raise UsageError(
                "this federation is closed: use it inside its `with` block, and before `close()`"
            )
        return self.bridge.wait(work)


def _end(bridge: LoopThread, stack: AsyncExitStack) -> None:
    bridge.close(after=stack.aclose())


class Blocking:
    """Stands for a `Dataset`, a `Federation` or its `studies`."""

    def __init__(self, target: Any, session: _Session) -> None:
        self._target, self._session = target, session

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle ask before there is a target
            raise AttributeError(name)
        found = getattr(self._target, name)
        if not inspect.ismethod(found):
            return self._wrapped(found)

        @wraps(found)
        def method(*arguments: Any, **keywords: Any) -> Any:
            try:
                made = found(*arguments, **keywords)
                return self._wrapped(self._session.wait(made) if inspect.iscoroutine(made) else made)
            except UnpooledError as error:
                raise error.with_traceback(None) from None  # the frames of the loop's thread tell nothing

        return method

    def _wrapped(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._wrapped, value))
        if isinstance(value, federation.Federation):
            return BlockingFederation(value, self._session)
        return Blocking(value, self._session) if isinstance(value, Dataset | Studies) else value

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(self._target), *dir(type(self))} if not name.startswith("_")]

    def __repr__(self) -> str:
        return repr(self._target)


class BlockingFederation(Blocking):
    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _opener[**P](opening: Callable[P, AbstractAsyncContextManager[Any]]) -> Callable[P, BlockingFederation]:
    @wraps(opening)
    def open_blocking(*arguments: P.args, **keywords: P.kwargs) -> BlockingFederation:
        manager, session = opening(*arguments, **keywords), _Session()
        try:
            return BlockingFederation(session.wait(session.stack.enter_async_context(manager)), session)
        except BaseException as error:
            session.close()
            raise (error.with_traceback(None) if isinstance(error, UnpooledError) else error) from None

    return open_blocking


connect = _opener(federation.connect)
local = _opener(local_federation.local)
