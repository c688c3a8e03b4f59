"""Ordinary models of many kinds are read as NumPyro reads them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from derive.numpy_only import fold
from derive.oracle import Oracle, check
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import gibbs_jax as gj

pytestmark = pytest.mark.x64

Y = np.array([0.3, 1.2, 0.8, 2.0])
COUNTS = np.array([0, 3, 1, 2])
HALVES = dist.Categorical(np.ones(2) / 2)


class Tempered(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) / 2


def shifted(base, loc, scale=1.0):
    return dist.TransformedDistribution(base, transforms.AffineTransform(loc, scale))


LIKELIHOODS = {
    "right censored": (
        lambda a, s: dist.RightCensoredDistribution(dist.Weibull(s, 2.0), COUNTS > 1),
        Y,
    ),
    "left censored": (lambda a, s: dist.LeftCensoredDistribution(dist.Normal(a, s), Y < 1), Y),
    "interval censored": (
        lambda a, s: dist.IntervalCensoredDistribution(dist.Normal(a, s), Y < 0.5, Y > 1.5),
        np.column_stack([Y, Y + 1]),
    ),
    "mixture": (lambda a, s: dist.MixtureSameFamily(HALVES, dist.Normal(a * Y[:2], s)), Y),
    "mixture of supports": (
        lambda a, s: dist.MixtureGeneral(
            HALVES, [dist.Normal(a, 1), dist.Exponential(s)], support=constraints.real
        ),
        Y - 1,
    ),
    "shifted exponential": (lambda a, s: shifted(dist.Exponential(s), a), Y),
    "folded": (lambda a, s: dist.FoldedDistribution(dist.Normal(a, s)), Y),
    "ordinal": (lambda a, s: dist.OrderedLogistic(a * Y, s * jnp.arange(3)), COUNTS),
    "beta binomial": (lambda a, s: dist.BetaBinomial(s, jnp.exp(a), 3), COUNTS),
    "beta proportion": (lambda a, s: dist.BetaProportion(jax.nn.sigmoid(a), s), Y / 3),
    "dirichlet": (lambda a, s: dist.Dirichlet(Y * s), Y / Y.sum()),
    "dirichlet multinomial": (lambda a, s: dist.DirichletMultinomial(s * Y, 6), COUNTS),
    "softmax": (lambda a, s: dist.Categorical(jax.nn.softmax(a * Y)), COUNTS),
    "zero inflated": (
        lambda a, s: dist.ZeroInflatedDistribution(dist.Poisson(s), gate_logits=a),
        COUNTS,
    ),
    "von Mises": (dist.VonMises, Y),
    "multivariate t": (lambda a, s: dist.MultivariateStudentT(3, a * Y, s * np.eye(4)), Y),
    "real sd": (lambda a, s: dist.Normal(0, a + 0.3), Y),
    "real factor": (lambda a, s: dist.MultivariateNormal(0, scale_tril=a * np.eye(4)), Y),
    "moving truncation": (lambda a, s: dist.TruncatedNormal(0, s, low=a), Y),
    "open truncation": (lambda a, s: dist.TruncatedNormal(a, s, low=np.array([0, -np.inf] * 2)), Y),
    "zero exposure": (lambda a, s: dist.Poisson(jnp.exp(a + jnp.log(COUNTS))), COUNTS),
    "zero dose": (lambda a, s: dist.Poisson(COUNTS**s), COUNTS),
    "capped mean": (lambda a, s: dist.Normal(jnp.minimum(a, np.array([0, np.inf] * 2)), s), Y),
    "excluded category": (
        lambda a, s: dist.Categorical(logits=jnp.append(a * Y, -jnp.inf)),
        COUNTS,
    ),
    "subclass": (Tempered, Y),
    "repeated value": (lambda a, s: dist.Normal(a * Y, s), 0.0),
    "events": (lambda a, s: dist.Normal(a * Y, s).to_event(1).expand([2]).mask(Y[:2] > 1), Y),
    "small integers": (lambda a, s: dist.Binomial(np.int8(127), logits=a), np.int8([127, 3])),
    "unsigned": (
        lambda a, s: dist.Normal(a * COUNTS.astype(np.uint8), s),
        np.uint8([0, 255, 1, 2]),
    ),
    "booleans": (lambda a, s: dist.Normal(a * (Y > 1), s), Y > 0.5),
    "float32": (lambda a, s: dist.LogNormal(a * Y.astype(np.float32), s), Y.astype(np.float32)),
}
PRIORS = {
    "LKJ": lambda: dist.LKJ(3, 2.0),
    "LKJ factor": lambda: dist.LKJCholesky(3, 2.0),
    "ordered": lambda: dist.TransformedDistribution(
        dist.Normal().expand([3]), transforms.OrderedTransform()
    ),
    "flat ordered": lambda: dist.ImproperUniform(constraints.ordered_vector, (), (3,)),
    "flat interval": lambda: dist.ImproperUniform(constraints.interval(1, 2), (2,), (3,)),
    "zero sum": lambda: dist.ZeroSumNormal(1.0, (3,)),
    "stretched beta": lambda: shifted(dist.Beta(2, 2), -1.0, 2.0),
    "log-uniform": lambda: dist.LogUniform(0.1, 3.0),
    "geometric": lambda: dist.Geometric(0.3),
    "uniform counts": lambda: dist.DiscreteUniform(np.array([1, 2]), np.array([3, 5])),
    "conditional autoregression": lambda: dist.CAR(0.0, 0.5, 2.0, 1 - np.eye(3)),
    "low rank": lambda: dist.LowRankMultivariateNormal(Y, Y[:, None], Y),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihood(name):
    def model(y):
        a, s = sample("a", dist.Normal()), sample("s", dist.Gamma(2, 2))
        sample("y", LIKELIHOODS[name][0](a, s), obs=y)

    y = LIKELIHOODS[name][1]
    exact = np.asarray(y, int if np.asarray(y).dtype.kind in "iu" else float)
    check(model, {"y": y}, reference=(model, {"y": exact}))


@pytest.mark.parametrize("name", PRIORS)
def test_prior(name):
    def model():
        sample("y", dist.Normal(sample("x", PRIORS[name]()).ravel()[-1], 1), obs=Y)

    check(model)


def schools():
    mean, sd = sample("mean", dist.Normal(0, 5)), sample("sd", dist.HalfCauchy(5))
    with plate("schools", 4):
        effects = sample("effects", dist.Normal(mean, sd))
        others = sample("others", shifted(dist.Normal(), mean, sd))
        sample("y", dist.Normal(effects + others, 1))


@pytest.mark.parametrize(
    "handler",
    [
        lambda model: handlers.scope(model, "inner"),
        lambda model: handlers.reparam(model, {"effects": LocScaleReparam(0)}),
        lambda model: handlers.reparam(model, {"effects": LocScaleReparam()}),
        lambda model: handlers.reparam(model, {"others": TransformReparam()}),
        lambda model: handlers.condition(model, {"sd": 2.0}),
        lambda model: handlers.scale(model, 0.5),
        lambda model: handlers.seed(model, 0),
    ],
)
def test_handlers(handler):
    conditioned = handlers.condition(schools, {"y": Y})
    blocks = check(handler(conditioned))
    assert all(block.exact for name, block in blocks.items() if not name.endswith("sd"))


@pytest.mark.parametrize(
    "statement",
    [
        lambda x: numpyro.factor("wall", dist.Exponential().log_prob(x)),
        lambda x: sample("y", shifted(dist.Exponential(), -x), obs=0.0),
        lambda x: sample("y", dist.Poisson(x), obs=0),
        lambda x: sample("y", dist.Bernoulli(1 - x), obs=1),
        lambda x: sample("y", dist.Dirichlet(x * Y), obs=Y / Y.sum()),
    ],
)
def test_density_vanishes_where_a_value_or_parameter_is_invalid(statement):
    oracle = Oracle(lambda: statement(sample("x", dist.Normal())))
    (site,), terms = oracle.sites, [term.log for term in oracle.model.terms]
    for x in (-0.1, 0.1):
        total = sum(map(np.sum, fold(terms, {site.variable: np.array(x)})))
        assert np.isfinite(total) == (x > 0)
    assert not oracle.check_plan()[0].exact


def test_latent_mask_and_scale_keep_constants():
    def model():
        z, weight = sample("z", dist.Bernoulli(0.3).expand([4])), sample("weight", dist.Beta(2, 2))
        mean = sample("mean", dist.Normal())
        sample("y", dist.Normal(mean, 2).mask(z == 1), obs=Y)
        with handlers.scale(scale=weight):
            sample("counts", dist.Poisson(2.0), obs=COUNTS)

    blocks = check(model)
    assert blocks["z"].exact and blocks["mean"].exact


def test_branches():
    def model():
        x = sample("x", dist.Normal())
        above, below = (lambda _, m=m: sample("u", dist.Normal(m)) for m in (1.0, 0.0))
        mean = cond(x > 0, above, below, None)
        sample("y", dist.Normal(mean, 1), obs=Y)

    check(model)


def test_numpy_on_the_data_and_a_label_as_their_index():
    def model(levels, group, y):
        effects = sample("effects", dist.Normal().expand([len(np.unique(group))]))
        z = sample("z", dist.Categorical(np.ones(group.max() + 1) / 4))
        sample("y", dist.Normal(effects[group] + np.log(levels)[z], y.std()), obs=y - y.mean())

    def with_jax():
        effects = sample("effects", dist.Normal().expand([4]))
        z = sample("z", dist.Categorical(np.ones(4) / 4))
        sample("y", dist.Normal(effects[COUNTS] + jnp.log(Y)[z], Y.std()), obs=Y - Y.mean())

    data = {"levels": Y.tolist(), "group": COUNTS, "y": Y}
    assert check(model, data, reference=(with_jax, {}))["z"].exact


def test_table_columns():
    def model(x, y):
        sample("y", dist.Normal(sample("slope", dist.Normal()) * x.values + x, 1), obs=y.to_numpy())

    table = pytest.importorskip("pandas").DataFrame({"x": COUNTS, "y": Y})
    assert check(model, dict(table))["slope"].exact


def test_masked_padding_may_hold_any_index():
    def model(group, seen):
        effects = sample("effects", dist.Normal().expand([3]))
        sds = sample("sds", dist.Uniform(0, 5).expand([3]))
        sample("y", dist.Normal(effects[group], sds[group]).mask(seen), obs=Y)

    assert check(model, {"group": COUNTS, "seen": COUNTS < 3})["effects"].exact
    with pytest.raises(ValueError, match="index 3"):
        gj.derive(model, {"group": COUNTS, "seen": COUNTS != 2})


def test_dict_of_data_keeps_its_order():
    def model(columns):
        slopes = sample("slopes", dist.Normal().expand([2]))
        sample("y", dist.Normal(slopes @ jnp.stack(list(columns.values())), 1), obs=Y)

    check(model, {"columns": {"weight": Y, "age": COUNTS}})


def test_empty_sites_beside_others():
    def model(censored, y):
        mean = sample("mean", dist.Normal())
        spare = sample("spare", dist.Normal(mean).expand(censored.shape))
        sample("censored", dist.Normal(spare, 1), obs=censored)
        sample("y", dist.Normal(mean + spare.sum(), 1), obs=y)

    plan = gj.derive(model, {"censored": Y[:0], "y": Y}).plan
    assert [block[:2] for block in plan] == [(("mean",), "conjugate normal")]


def test_only_trusted_childless_sites_are_drawn_forward():
    def model():
        sd = sample("sd", dist.Gamma(2, 2))
        sample("tempered", Tempered(0, sd))
        sample("flat", dist.ImproperUniform(constraints.interval(0, sd), (), ()))
        sample("tallies", dist.Multinomial(5, logits=sd * Y))

    plan = gj.derive(model).plan
    assert [block.sites for block in plan if block.method == "forward draw"] == [("tallies",)]


@pytest.mark.parametrize(
    ("prior", "step", "likelihood"),
    [
        (dist.Normal(), lambda x: 0.999 * x + 0.001, dist.Normal),
        (dist.Gamma(2, 2), lambda x: (1.001 * x)[::-1], lambda x: dist.Normal(0, x**-0.5)),
        (dist.Gamma(2, 2), lambda x: x * 1.001, dist.Exponential),
    ],
)
def test_deep_expressions(prior, step, likelihood):
    def model():
        x = sample("x", prior.expand([4]))
        for _ in range(1000):
            x = step(x)
        sample("y", likelihood(x), obs=Y)

    assert gj.derive(model).plan[0].method.startswith("conjugate")
