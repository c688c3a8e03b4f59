"""The check of filled rows refuses every model that they change, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, handlers, sample
from numpyro.contrib.control_flow import scan

import gibbs_jax as gj
from gibbs_jax.batch.members import stacked
from gibbs_jax.batch.padding import check_gaps, check_padding

Y = np.random.default_rng(0).normal(size=12)


def observe(y, mean, mask):
    with handlers.mask(mask=mask):
        sample("y", dist.Normal(mean, 1), obs=y)


def unmasked(y, mask):
    observe(y, sample("mu", dist.Normal()), True)


def far_from_zero(y, mask):
    observe(y + 1e7, sample("mu", dist.Normal(0, len(y))), mask)


def impossible_near_zero(y, mask):
    sample("y", dist.Uniform(-9, sample("top", dist.Exponential(1))), obs=y + 5)


def whole_parameter(y, mask):
    observe(y, sample("k", dist.Poisson(2)), True)


def bounded_parameter(y, mask):
    observe(y, sample("k", dist.Uniform(1, 5)), True)


def centred(y, mask):
    observe(y, sample("mu", dist.Normal(y.mean())), mask)


def reported(y, mask):
    observe(y, mu := sample("mu", dist.Normal()), mask)
    deterministic("gap", mu - y.mean())


def childless(y, mask):
    observe(y, mu := sample("mu", dist.Normal()), mask)
    sample("next_mean", dist.Normal(mu, len(y) ** -0.5))


def by_row_unmasked(y, mask):
    observe(y, sample("x", dist.Normal().expand([len(y)])), True)


def by_row_counted(y, mask):
    observe(y, sample("x", dist.Normal(0, 1 / len(y)).expand([len(y)])), mask)


def by_row_centred(y, mask):
    x = sample("x", dist.Normal().expand([len(y)]))
    observe(y, x - x.mean(), mask)


def shares(y, mask):
    observe(y, sample("x", dist.Dirichlet(jnp.ones(len(y)))), mask)


def break_anywhere(y, mask):
    observe(y, jnp.arange(len(y)) > sample("k", dist.Categorical(logits=jnp.zeros(len(y)))), mask)


def break_in_real_rows(y, mask):
    k = sample("k", dist.Categorical(logits=jnp.where(mask, 0, -jnp.inf)))
    observe(y, jnp.arange(len(y)) > k, mask)


def masked_moments(y, mask):
    centre = jnp.sum(y * mask) / mask.sum()
    mu = sample("mu", dist.Normal(centre, mask.sum()))
    factor("fit", jnp.where(mask, -((y - mu) ** 2), 1.0))
    deterministic("residual", y - mu)


def by_row_outside(y, mask):
    observe(y, sample("x", dist.StudentT(4, sample("mu", dist.Normal())).expand([len(y)])), mask)


def by_row_inside(y, mask):
    with handlers.mask(mask=mask):
        by_row_outside(y, True)


def walk(y, mask):
    sd = sample("sd", dist.HalfNormal())
    observe(y, sample("x", dist.GaussianRandomWalk(sd, len(y))), mask)


def markov(y, mask):
    moves = sample("moves", dist.Dirichlet(jnp.ones((2, 2))))

    def step(z, row):
        z = sample("z", dist.Categorical(moves[z]))
        return z, observe(row[0], z, row[1])

    scan(step, 0, (y, mask))


def check(model, rows=3, **data):
    with jax.enable_x64(True):
        check_padding(model, data, stacked({"y": [Y, Y[:rows]]}, "mask"), "mask")


WRONG = {
    "y": [unmasked, impossible_near_zero, whole_parameter, bounded_parameter],
    "mu": [far_from_zero, centred],
    "x": [by_row_counted, shares],
    "k": [break_anywhere],
    "gap": [reported],
    "next_mean": [childless],
}
WRONG["y"] += [by_row_unmasked, by_row_centred]


@pytest.mark.parametrize(("model", "site"), [(m, site) for site in WRONG for m in WRONG[site]])
def test_a_model_that_the_filling_changes_is_refused(model, site):
    with pytest.raises(ValueError, match=f"Member 1 has 3 rows .* 12, which changes .*'{site}'"):
        check(model)


@pytest.mark.parametrize("rows", [0, 1])
def test_members_of_under_two_rows_do_not_escape(rows):
    with pytest.raises(ValueError, match=f"Member 1 has {rows} rows"):
        gj.sample_batch(0, unmasked, over={"y": [Y, Y[:rows]]})


@pytest.mark.parametrize(
    "model", [break_in_real_rows, masked_moments, by_row_outside, by_row_inside, walk, markov]
)
def test_a_right_model_passes(model):
    check(model)


def test_shared_arguments_may_have_rows():
    def trend(t, y, mask, uses_mask):
        observe(y, t * sample("slope", dist.Normal()), mask if uses_mask else True)

    check(trend, t=np.arange(12.0), uses_mask=True)
    with pytest.raises(ValueError, match="changes site 'y'"):
        check(trend, t=np.arange(12.0), uses_mask=False)


def test_a_model_may_have_its_length_from_elsewhere():
    def trend(y, mask, uses_mask):
        observe(y, np.arange(12) * sample("slope", dist.Normal()), mask if uses_mask else True)

    check(trend, uses_mask=True)
    with pytest.raises(ValueError, match="changes site 'y'"):
        check(trend, rows=1, uses_mask=False)


def test_a_shared_mask_is_not_dropped():
    with pytest.raises(ValueError, match="would replace the shared one"):
        gj.sample_batch(0, walk, {"mask": Y > 0}, over={"y": [Y, Y[:3]]})


def test_what_stands_in_for_a_masked_nan_must_go_unread():
    def skips_nan(y, mask):
        observe(y, sample("mu", dist.Normal(jnp.nanmean(y))), mask)

    y = np.stack([Y, np.where(Y > 0, np.nan, Y)])
    over = {"y": y, "mask": ~np.isnan(y)}
    for model, site in [(skips_nan, "mu"), (unmasked, "y")]:
        with pytest.raises(ValueError, match=f"Member 1: site '{site}' depends on rows of 'y'"):
            gj.sample_batch(0, model, over=over)
    for model in (masked_moments, by_row_inside):
        check_gaps(model, {}, stacked(over, "mask"), "mask")
