"""Looking inside a model or a step that is a `functools.partial`, or is like one."""

import inspect
from pathlib import Path
from typing import Any


def bound_arguments(function: Any) -> dict[str, Any]:
    """The keywords that it holds. A ready model's arrays are among these."""
    return dict(getattr(function, "keywords", None) or {})


def innermost(function: Any) -> Any:
    """The function under any number of partials."""
    while (inner := getattr(function, "func", None)) is not None:
        function = inner
    return function


def describe(model: Any) -> str:
    """A model's name and line, to start a message with."""
    while (inner := inspect.unwrap(innermost(model))) is not model:
        model = inner
    if not (inspect.isfunction(model) or inspect.ismethod(model)):
        return "The model"
    code = model.__code__
    return f"Model {code.co_name!r} ({Path(code.co_filename).name}:{code.co_firstlineno})"
