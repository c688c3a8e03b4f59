"""Random models against NumPyro's log density. `RANDOM_MODELS=2000 pytest ...` runs more."""

import os

import pytest
from derive.oracle import check
from derive.random_models import RandomModel

pytestmark = pytest.mark.x64


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODELS", "50"))))
def test_random_model(seed):
    model = RandomModel(seed)
    blocks = check(model, model.data, seed=seed)
    # A block with a bounded member is not drawn in one piece, but its conditionals are exact too.
    missed = {n for n in model.conjugate if not (blocks[n].exact or "Gaussian" in blocks[n].method)}
    assert not missed, [blocks[name] for name in missed]
