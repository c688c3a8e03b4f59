"""Which elements a plot shows."""

from collections.abc import Sequence

import numpy as np

from gibbs_jax.diagnostics.elements import (
    Draws,
    Sites,
    checked,
    element_name,
    element_names,
    site_names,
    take,
    unknown_site,
)
from gibbs_jax.labels import Labels

Series = dict[str, np.ndarray]


def select(draws: Draws, sites: Sites, limit: int, labels: Labels | None) -> tuple[Series, int]:
    """At most `limit` named series, shared evenly among the sites, and how many were asked for."""
    arrays = checked(draws)
    wanted = requested(arrays, sites, labels)
    turns = sorted(
        (turn, place)
        for place, (_, indices) in enumerate(wanted)
        for turn in range(len(indices[:limit]))
    )
    series = {}
    for place, turn in sorted((place, turn) for turn, place in turns[:limit]):
        site, indices = wanted[place]
        name = element_name(site, arrays[site].shape[2:], indices[turn], labels)
        series[name] = take(arrays[site], indices[turn]).astype(float)
        if not np.isfinite(series[name]).all():
            raise not_finite(name)
    return series, sum(len(indices) for _, indices in wanted)


def requested(
    arrays: Series, sites: Sites, labels: Labels | None
) -> list[tuple[str, Sequence[int]]]:
    """A site and flat indices for each name asked for."""
    wanted = [_resolve(name, arrays, labels) for name in site_names(arrays, sites, labels)]
    if not any(indices for _, indices in wanted):
        raise ValueError("There are no draws to plot. Name at least one site.")
    return [(site, indices) for site, indices in wanted if indices]


def not_finite(name: str) -> ValueError:
    return ValueError(f"{name} has draws that are not finite. Leave it out with `sites=`.")


def _resolve(name: str, arrays: Series, labels: Labels | None) -> tuple[str, range]:
    """The site and flat indices that a site's or an element's name stands for.

    An element goes by the name that the summary prints, or failing that by its position.
    """
    if name in arrays:
        return name, range(arrays[name][0, 0].size)
    site = max((site for site in arrays if name.startswith(f"{site}[")), key=len, default=None)
    if site is None:
        raise unknown_site(name.partition("[")[0], arrays)
    shape = arrays[site].shape[2:]
    names = element_names(site, shape, labels)
    if name in names:
        return site, range(names.index(name), names.index(name) + 1)
    try:
        index = name.removeprefix(f"{site}[").removesuffix("]")
        flat = int(np.ravel_multi_index(tuple(int(i) for i in index.split(",")), shape))
    except ValueError:
        raise ValueError(
            f"There is no element {name!r}: site '{site}' has shape {shape}, indexed from 0, "
            f"with elements such as {', '.join(names[:3])}."
        ) from None
    return site, range(flat, flat + 1)
