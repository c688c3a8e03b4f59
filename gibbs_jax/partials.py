"""Looking inside a model or a step that is a `functools.partial`, or is like one."""

from typing import Any


def bound_arguments(function: Any) -> dict[str, Any]:
    """The keywords that it holds. A ready model's arrays are among these."""
    return dict(getattr(function, "keywords", None) or {})


def innermost(function: Any) -> Any:
    """The function under any number of partials."""
    while hasattr(function, "func"):
        function = function.func
    return function
