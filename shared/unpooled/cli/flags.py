"""A flag for every setting, so that the two cannot drift apart."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel


def with_flags[Command: Callable[..., Any]](*flags: inspect.Parameter) -> Callable[[Command], Command]:
    """Show these as the command's own flags. It receives those that are given in its `**` parameter."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        more = [flag for flag in flags if flag.name not in signature.parameters]
        command.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in more}
        return command

    return decorate


def flag(name: str, kind: Any, help: str | None, group: str, required: bool = False) -> inspect.Parameter:
    short = f"-{name}" if len(name) == 1 else None
    options = Parameter(help=help, group=group, negative=(), show_default=False, alias=short)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, options],
    )


def settings_flags(model: type[BaseModel]) -> list[inspect.Parameter]:
    """Values stay text here: the model checks them, and its errors name the setting."""
    group = "Settings (each wins over its FEDERATED_* variable)"
    return [
        flag(name, bool if field.annotation is bool else str, field.description, group)
        for name, field in model.model_fields.items()
        if field.description
    ]


def with_settings[Command: Callable[..., Any]](model: type[BaseModel]) -> Callable[[Command], Command]:
    return with_flags(*settings_flags(model))
