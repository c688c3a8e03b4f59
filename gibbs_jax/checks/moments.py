"""Which elements, and which pairs of them, have their moments compared."""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.elements import element_name, take
from gibbs_jax.labels import Labels

ALL_PAIRS_AMONG = 24
BLOCK_VALUES = 2**20


class Elements:
    """The scalar elements of arrays shaped (chain, draw, ...), numbered in one sequence."""

    def __init__(self, draws: dict[str, np.ndarray], labels: Labels | None = None) -> None:
        self.labels = labels
        self.shapes = {site: values.shape[2:] for site, values in draws.items()}
        self.sites = list(draws)
        sizes = [values[0, 0].size for values in draws.values()]
        self.count = sum(sizes)
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.within = np.concatenate([np.arange(size) for size in sizes])
        self.length = int(np.prod(draws[self.sites[0]].shape[:2]))

    def label(self, index: int) -> tuple[str, str]:
        site = self.sites[self.site_of[index]]
        return site, element_name(site, self.shapes[site], self.within[index], self.labels)

    def describe(self, statistic: str, *indices: int) -> tuple[str, str]:
        """The site, and a phrase such as "cross-moment of a and b[2]"."""
        sites, names = zip(*map(self.label, indices), strict=True)
        return sites[0], f"{statistic} of {' and '.join(names)}"

    def series(self, draws: dict[str, np.ndarray], indices: ArrayLike) -> np.ndarray:
        """The given elements' draws, shaped (chain, draw, element)."""
        indices = np.atleast_1d(indices)
        series = np.empty((*draws[self.sites[0]].shape[:2], len(indices)))
        for site in np.unique(self.site_of[indices]):
            own = self.site_of[indices] == site
            series[..., own] = take(draws[self.sites[site]], self.within[indices[own]])
        return series

    def spread(self, count: int) -> np.ndarray:
        """At most `count` elements, shared evenly among the sites."""
        return np.sort(np.argsort(self.within, kind="stable")[:count])

    def pairs(self) -> np.ndarray:
        """All pairs among the first few elements of each site, and all neighbours."""
        neighbours = zip(range(self.count - 1), range(1, self.count), strict=True)
        pairs = {*combinations(self.spread(ALL_PAIRS_AMONG).tolist(), 2), *neighbours}
        return np.array(sorted(pairs), int).reshape(-1, 2)

    def blocks(self, indices: np.ndarray) -> list[np.ndarray]:
        """`indices` in pieces whose draws take little memory."""
        step = max(1, BLOCK_VALUES // self.length)
        return [indices[first : first + step] for first in range(0, len(indices), step)]
