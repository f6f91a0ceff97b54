"""Runs a function inside a scope."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def inside(scope: Callable[[], AbstractContextManager[None]], function: F) -> F:
    """The scope covers the function's body, which for some kinds runs after the call returns."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return await function(*args, **kwargs)

    if inspect.isclass(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"Cannot decorate {function!r}. Use a `with` block inside it.")
    chosen = generator if inspect.isgeneratorfunction(function) else call
    chosen = coroutine if inspect.iscoroutinefunction(function) else chosen
    return cast(F, functools.wraps(function)(chosen))
