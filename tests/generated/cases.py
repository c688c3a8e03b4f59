"""From a seed to a model."""

from dataclasses import replace

import numpy as np
from generated import discrete_kinds, gaussian_kinds, large_kinds, smooth_kinds
from generated.parts import Draft

SEEDS_PER_FORM = 4  # Neighbours share their code and shapes, and so most of their compilation.
SHARES = {
    gaussian_kinds.regression: 4,
    smooth_kinds.generalised_linear: 5,
    gaussian_kinds.hierarchy: 4,
    smooth_kinds.one_sample: 3,
    large_kinds.multilevel: 3,
    discrete_kinds.mixture: 2,
    smooth_kinds.curve: 3,
    smooth_kinds.overdispersed: 2,
    smooth_kinds.bounded: 2,
    discrete_kinds.hidden_chain: 1,
    gaussian_kinds.state_space: 1,
    gaussian_kinds.selection: 1,
    discrete_kinds.detection: 1,
    discrete_kinds.change_point: 1,
    gaussian_kinds.wave: 1,
    discrete_kinds.tied: 1,
    large_kinds.shrinkage: 1,
}
KINDS = {kind.__name__: kind for kind in SHARES}
_TURNS = [k.__name__ for turn in range(max(SHARES.values())) for k in SHARES if SHARES[k] > turn]


def generate(seed, kind=None, twist=None):
    form = seed // SEEDS_PER_FORM
    kind = kind or _TURNS[form % len(_TURNS)]
    draft = Draft(np.random.default_rng([0, form]), np.random.default_rng([1, seed]), twist)
    case = KINDS[kind](draft)
    return replace(case, unknowns=draft.unknowns, description=" ".join([kind, *draft.words]))
