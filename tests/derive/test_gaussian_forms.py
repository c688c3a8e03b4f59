"""Changes of variables and integrals of Gaussian latents, against NumPyro and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import factor, plate, sample
from numpyro.infer.util import log_density as numpyro_density
from scipy import sparse, stats

import gibbs_jax as gj
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.density import trial_point
from gibbs_jax.problem.frames import Frames
from gibbs_jax.problem.model import log_density, traced
from gibbs_jax.problem.problem import Problem
from gibbs_jax.reading.reader import read_model
from gibbs_jax.rules import Offer, centring, fitted, paths, scatter, slices
from gibbs_jax.rules.planner import Planner

pytestmark = pytest.mark.x64
RNG = np.random.default_rng(0)
Y, TIMES, GROUP = RNG.normal(size=(70, 4)), RNG.normal(size=70), np.arange(70) % 5


def normal(name, *shape, loc=0.0, scale=1.0):
    return sample(name, dist.Normal(loc, scale).expand(shape))


def positive(name, *shape):
    return sample(name, dist.LogNormal().expand(shape))


def problem_of(model):
    return Problem.of(gj.derive(model, rules=[slices.COORDINATES]).reading)


def offered(rule, problem):
    offers = rule.offers(problem, Planner.of(gj.rules.DEFAULT, {}, {}))
    return next((offer for offer in offers if isinstance(offer, Offer)), None)


def height(terms, env):
    return fold(traced(lambda own: log_density(terms, own), [term.log for term in terms]), env)


def recursion(step, first, shocks, **options):
    return lax.scan(lambda x, shock: (step(x, shock),) * 2, first, shocks, **options)[1]


PATHS = {
    "sum": lambda s: jnp.cumsum(s * normal("z", 36)),
    "sum from a start": lambda s: jnp.cumsum(jnp.append(normal("a"), normal("z", 35, loc=s))),
    "sum of sums": lambda s: jnp.cumsum(jnp.cumsum(normal("z", 36, scale=s))),
    "sums by row": lambda s: jnp.cumsum(normal("z", 3, 12) * positive("t", 3, 1) * s, axis=1),
    "uneven steps": lambda s: recursion(
        lambda x, e: s * x - e, 0.0, normal("z", 36) * TIMES[:36] / s, reverse=True
    ),
    "stationary start": lambda s: recursion(
        lambda x, e: x / 2 + s * e, (z := normal("z", 37))[0] / s, z[1:]
    ),
    "vector state": lambda s: recursion(
        lambda x, e: Y[:2, :2] @ x / 2 + e * s, jnp.zeros(2), normal("z", 18, 2)
    ),
}


def path_model(path):
    return lambda: sample("y", dist.Normal(path(positive("s")).ravel(), 1), obs=Y[:36, 0])


@pytest.mark.parametrize("name", PATHS)
def test_a_centred_path_has_the_density_of_its_shocks_over_the_jacobian(name):
    problem = problem_of(path_model(PATHS[name]))
    offer, gaps = offered(paths.RULE, problem), []
    assert offer.cost <= 1
    update = offer.build([])
    old, new = update.changes[0].old, update.changes[-1].new
    for seed in range(2):
        env = trial_point(problem.sites, seed)

        def there(z, env=env):
            update.enter(own := env | {old: z})
            update.leave(own)
            return own[new], own[old]

        def mapped(z, there=there):
            return there(z), jax.jacfwd(there)(z)[0].reshape(old.size, -1)

        (path, back), jacobian = fold(graph.trace(mapped, graph.constant(env[old])))
        np.testing.assert_allclose(back, env[old], atol=1e-9)
        after = height(offer.easier.terms, env | {new: path}) + np.linalg.slogdet(jacobian)[1]
        gaps.append(after - height(problem.terms, env))
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-7)


@pytest.mark.parametrize(
    "path",
    [
        lambda s: jnp.cumsum(s * normal("z", 36) * (TIMES[:36] > 0)),
        lambda s: jnp.cumsum(jnp.maximum(s - 0.1, 0) * normal("z", 36)),
        lambda s: jnp.cumsum(s * normal("z", 36)[np.arange(36) // 2]),
        lambda s: recursion(lambda x, e: jnp.tanh(x) + s * e, 0.0, normal("z", 36)),
        lambda s: recursion(lambda x, e: x + s * e, (z := normal("z", 36))[3], z),
    ],
    ids=["no weight", "a scale of zero", "used twice", "not linear", "also the start"],
)
def test_a_path_that_would_not_give_its_shocks_back_is_left(path):
    assert offered(paths.RULE, problem_of(path_model(path))) is None


def factors(noise=lambda s: s, y=Y):
    mean = normal("mu", 4) + normal("f", 70, 2) @ normal("w", 2, 4)
    sample("y", dist.Normal(mean, noise(positive("s", 4))), obs=y)


def correlated_factors():
    root = sample("root", dist.LKJCholesky(2)) * positive("t", 2, 1)
    with plate("rows", 70):
        f = sample("f", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
    sample("y", dist.Normal(f[:, np.array([0, 1, 1, 0])] * normal("w", 4), 1), obs=Y)


LAWS = {
    factors: lambda v: (v["mu"], v["w"].T @ v["w"] + np.diag(v["s"] ** 2)),
    correlated_factors: lambda v: (
        0,
        (x := (v["root"] * v["t"])[[0, 1, 1, 0]] * v["w"][:, None]) @ x.T + np.eye(4),
    ),
}


@pytest.mark.parametrize("model", LAWS)
def test_the_integral_over_exchangeable_rows_is_their_normal_density(model):
    problem, gaps = problem_of(model), []
    terms = [t for t in offered(scatter.RULE, problem).easier.terms if t.place.name in ("f", "y")]
    for seed in range(2):
        env = trial_point(problem.sites, seed)
        mean, covariance = LAWS[model]({s.name: np.asarray(env[s.variable]) for s in problem.sites})
        exact = stats.multivariate_normal(cov=covariance).logpdf(Y - mean).sum()
        gaps.append(height(terms, env) - exact)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        lambda: factors(lambda s: s * np.exp(TIMES)[:, None]),
        lambda: factors(lambda s: s * positive("by row", 70, 1)),
        lambda: factors(y=np.where(Y > 2, np.nan, Y)),
    ],
    ids=["known weights", "latent weights", "gaps"],
)
def test_rows_that_differ_are_not_reduced(model):
    assert offered(scatter.RULE, problem_of(model)) is None


def varying_slopes():
    root = sample("root", dist.LKJCholesky(3)) * positive("t", 3, 1)
    a = sample("a", dist.MultivariateNormal(normal("mu", 3), scale_tril=root).expand([5]))
    sample("y", dist.Poisson(jnp.exp(jnp.sum(a[GROUP] * Y[:, :3], 1) / 3)), obs=GROUP)


def items():
    slope, difficulty = positive("slope", 4), normal("difficulty", 4, scale=positive("t"))
    sample("y", dist.Bernoulli(logits=slope * (TIMES[:, None] - difficulty)), obs=Y > 0)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "joined"), [(varying_slopes, 1), (items, 2)])
def test_frames_of_sets_are_inverses_with_the_right_jacobian(model, joined):
    problem = problem_of(model)
    coordinates = Coordinates(problem.sites, problem.terms)
    frames, z = Frames(coordinates), np.random.default_rng(0).normal(size=coordinates.size) / 2
    assert [len(block.sites) for block in frames.blocks] == [joined]

    @jax.jit
    def results(z):
        env, plain = coordinates.at(z[::-1], {})[0], lambda v: coordinates.flatten(at(v)[0])
        stand_ins = frames.tuned(env, frames.start(env), z, z, jnp.ones(()))
        at = lambda v: frames.at(v, {}, stand_ins)  # noqa: E731
        whole = at(z)[1] - coordinates.at(plain(z), {})[1]
        return frames.flatten(at(z)[0], stand_ins), whole, jax.jacfwd(plain)(z), stand_ins

    back, jacobian, matrix, stand_ins = results(z)
    assert all(np.any(own["curvature"][0, 0] > 0) for own in stand_ins.values())
    np.testing.assert_allclose(back, z, atol=1e-9)
    assert jacobian == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-8)


CELL = np.arange(64).reshape(8, 8)
LEFT, RIGHT = np.concatenate([[a[:-1].ravel(), a[1:].ravel()] for a in (CELL, CELL.T)], 1)
ADJACENT = sparse.csr_matrix((1.0 + LEFT % 2, (LEFT, RIGHT)), shape=(64, 64))


def differences(spelling):
    u = sample("u", dist.ImproperUniform(dist.constraints.real, (), (64,)))
    factor("neighbours", spelling(u[LEFT] - u[RIGHT], s := positive("s")) - 63 * jnp.log(s))
    return u


def autoregression(matrix, **options):
    rho = sample("rho", dist.Uniform(0, 1))
    return sample("u", dist.CAR(normal("mu"), rho, positive("tau"), matrix, **options))


@pytest.mark.parametrize(
    "field",
    [
        lambda: differences(lambda d, s: -jnp.sum(d**2) / s**2 / 2),
        lambda: differences(lambda d, s: -s / 2 * (d @ d)),
        lambda: autoregression(ADJACENT + ADJACENT.T, is_sparse=True),
        lambda: autoregression((ADJACENT + ADJACENT.T).toarray()),
    ],
    ids=["scaled sum", "inner product", "sparse CAR", "dense CAR"],
)
def test_each_spelling_of_a_map_is_whitened(field):
    def model():
        sample("y", dist.Poisson(jnp.exp(field())), obs=GROUP[:64])

    problem, gaps = problem_of(model), []
    assert gj.derive(model).plan.rules("u") == ["whitening"]
    for seed in range(2):
        env = trial_point(problem.sites, seed)
        values = {site.name: env[site.variable] for site in problem.sites}
        exact = jax.jit(lambda v: numpyro_density(model, (), {}, v)[0])(values)
        gaps.append(height(problem.terms, env) - float(exact))
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-7)


def test_crossed_factors_with_correlated_effects_get_no_joint_factor():
    person, item = (RNG.integers(n, size=3000) for n in (200, 100))

    def model(law):
        a = sample("a", dist.MultivariateNormal(0, 1 + jnp.eye(2)).expand([200]))
        mean = (
            a[person, 0] + a[person, 1] * (item % 3) + normal("b", 100, scale=positive("s"))[item]
        )
        sample("y", law(mean), obs=person % 2)

    assert all(len(block.sites) < 3 for block in gj.derive(lambda: model(dist.Normal)).plan)
    binary = gj.derive(lambda: model(lambda x: dist.Bernoulli(logits=x)))
    assert binary.plan.rules("a") == ["hamiltonian"]


PRODUCTS = {
    "root @ z": lambda sd, root, z: (sd[:, None] * root) @ z((3, 7)),
    "diagonal": lambda sd, root, z: jnp.diag(sd) @ root @ z((3, 7)),
    "z @ root.T": lambda sd, root, z: (z((7, 3)) @ (sd[:, None] * root).T).T,
    "root @ z.T": lambda sd, root, z: (root * sd[:, None]) @ z((7, 3)).T,
    "einsum": lambda sd, root, z: jnp.einsum("gj,ij->ig", z((7, 3)), sd[:, None] * root),
    "upper": lambda sd, root, z: (z((7, 3)) @ (sd[:, None] * root)).T,
    "inverse": lambda sd, root, z: jnp.linalg.inv(sd[:, None] * root) @ z((3, 7)),
    "signed": lambda sd, root, z: ((sd - 1)[:, None] * root) @ z((3, 7)),
}


MULTIPLES = {
    "before": lambda sd, z: 5 * z * sd,
    "negated and picked": lambda sd, z: (-z / 3)[::-1] * sd[0],
    "reversed": lambda sd, z: (2 * z[::-1]) * sd,
    "shifted": lambda sd, z: (z + 1) * sd,
    "also bare": lambda sd, z: 2 * z * sd + 2 * z,
}


@pytest.mark.parametrize("name", MULTIPLES)
def test_multiples_of_effects_are_centred_in_the_terms_and_the_statements(name):
    def model():
        sd = sample("sd", dist.HalfNormal(1).expand([3]))
        z = sample("z", dist.Normal().expand([3]))
        sample("y", dist.Cauchy(MULTIPLES[name](sd, z), 1), obs=np.arange(3.0))

    problem = Problem.of(read_model(model, {}, ()))
    found = centring._centred(problem, problem.sites[1])
    assert isinstance(found, str) == (name in ("reversed", "shifted", "also bare"))
    if isinstance(found, str):
        return
    (easier, change), gaps = found, []
    for values in np.random.default_rng(0).exponential(size=(3, 2, 3)):
        env = {site.variable: jnp.asarray(x) for site, x in zip(problem.sites, values, strict=True)}
        before, effects = log_density(problem.terms, env), graph.evaluate(change.forward, env)
        env = {problem.sites[0].variable: values[0], change.new: effects}
        gaps.append(log_density(easier.terms, env) + np.log(effects / values[1]).sum() - before)
        mean = graph.evaluate(easier.factors[-1].parameters["loc"], env)
        np.testing.assert_allclose(mean, MULTIPLES[name](*values))
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-9)


@pytest.mark.parametrize("name", PRODUCTS)
def test_effects_times_a_lower_root_are_centred_without_changing_their_law(name):
    def model():
        sd = sample("sd", dist.HalfNormal(1).expand([3]))
        root = sample("root", dist.LKJCholesky(3, 2.0))
        effects = PRODUCTS[name](sd, root, lambda shape: sample("z", dist.Normal().expand(shape)))
        sample("y", dist.Logistic(effects, 1), obs=np.sin(np.arange(21.0)).reshape(3, 7))

    problem = Problem.of(read_model(model, {}, ()))
    found = centring._correlated(problem, problem.sites[2])
    assert (found is None) == (name in ("upper", "inverse", "signed"))
    if found is None:
        return
    assert fitted.cost_of(found[0])[0] > 1  # Centred, they make a funnel.
    (easier, change), rng, gaps = found, np.random.default_rng(0), []
    for seed in range(3):
        sd, root = rng.exponential(size=3), dist.LKJCholesky(3).sample(jax.random.key(seed))
        values = sd, root, rng.normal(size=change.old.shape)
        env = {site.variable: jnp.asarray(x) for site, x in zip(problem.sites, values, strict=True)}
        env[change.new] = graph.evaluate(change.forward, env)
        np.testing.assert_allclose(graph.evaluate(change.back, env), values[2])
        jacobian = 7 * np.log(sd * np.diag(root)).sum()
        gaps.append(log_density(easier.terms, env) + jacobian - log_density(problem.terms, env))
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-9)
