"""Tables: what counts as one, its checked columns, and reading one from a file.

This module imports no library, as the command's options are JSON too.
"""

import json
from collections import Counter
from typing import Any

MAX_DEPTH = 32  # NumPy cannot iterate over more axes.


def parse_json(text: str) -> Any:
    """JSON that nests no deeper than the limit, and has no name twice in an object."""
    too_deep = ValueError(f"lists and objects nest over {MAX_DEPTH} deep, the limit. Flatten them.")
    try:
        value = json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inner = (x for items in level for x in items if type(x) in (list, dict))
        level = [x.values() if type(x) is dict else x for x in inner]
    if level:
        raise too_deep
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the name {name!r} appears twice in one object. Remove one.")
    return members
