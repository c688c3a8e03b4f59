"""The comparisons behind `rules/costs.py`: `python experiments/benchmark_costs.py [NAME ...]`.

Each runs two methods on one kind of model, at half and at twice the size at which the planner
changes from the first to the second. A side is forced by its rule's id, or by moving the figure.
The rate is the least bulk ESS of one chain, per second of CPU. A ratio near 1 at either size, or
one that crosses 1 between them, means that the figure makes no cliff.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, sample
from numpyro.contrib.control_flow import scan
from workloads import WORKLOADS

import gibbs_jax as gj

Job = tuple[Callable[..., None], dict[str, Any], list[str]]
SECONDS = 0.6


class Comparison(NamedTuple):
    """`sides` are options of `derive`. Where they are equal, the figure is raised and lowered.

    `sizes` are the job's, where those are not in the figure's own unit. The `zeroed` figures would
    give the job to a third method.
    """

    figure: str
    job: Callable[[int], Job]
    sides: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    sizes: tuple[int, ...] = ()
    zeroed: tuple[str, ...] = ()


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)


def normal(name: str, size: int, scale: Any = 1.0) -> Any:
    return sample(name, dist.Normal(0, scale).expand([size]))


def scale(name: str) -> Any:
    return sample(name, dist.HalfNormal(1))


def logistic(size: int, rows: int = 1000) -> Job:
    X = (noise(rows, size) + 0.5 * noise(rows, 1)) / size**0.5
    y = noise(rows) < X @ noise(size)
    return lambda: sample("y", dist.Bernoulli(logits=X @ normal("x", size)), obs=y), {}, ["x"]


def hidden_chain(labels: int) -> Job:
    return WORKLOADS["hmm"](np.random.default_rng(0), 12 * labels / 2000)


def independent(size: int) -> Job:
    def model() -> None:
        x = sample("x", dist.Logistic(0, 1).expand([size]))
        sample("y", dist.Logistic(x, scale("s")), obs=noise(20, size) + noise(size))

    return model, {}, ["x", "s"]


def effects(family: Callable[..., Any], counts: list[int], rows: int) -> Job:
    """Crossed effects under normal noise."""
    rng = np.random.default_rng(0)
    groups = [rng.integers(count, size=rows) for count in counts]
    truth = sum(0.5 * noise(count)[group] for count, group in zip(counts, groups, strict=True))
    y = truth + noise(rows)

    def model() -> None:
        mean = sample("mu", dist.Normal())
        for k, (count, group) in enumerate(zip(counts, groups, strict=True)):
            mean += sample(f"x{k}", family(0, scale(f"s{k}")).expand([count]))[group]
        sample("y", dist.Normal(mean, 1), obs=y)

    return model, {}, ["mu", *(f"s{k}" for k in range(len(counts)))]


def several_scales(size: int) -> Job:
    def model() -> None:
        s = sample("s", dist.HalfNormal(1).expand([size]))
        x = sample("x", dist.Normal(0, s).expand([40, size]))
        sample("y", dist.Poisson(jnp.exp(x)), obs=np.round(np.exp(1 + noise(40, size) / 2) / 2))

    return model, {}, ["s"]


def linked(size: int, partners: Callable[[np.ndarray], np.ndarray]) -> Job:
    """Normal elements, each observed in a sum with its `partners`."""
    others = partners(np.arange(size))

    def model() -> None:
        x = normal("x", size, sample("precision", dist.Gamma(2, 2)) ** -0.5)
        sample("y", dist.Normal(x + x[np.array(others)].sum(axis=0), 0.3), obs=noise(size))

    return model, {}, ["x"]


def labels(size: int) -> Job:
    def model() -> None:
        z = sample("z", dist.Categorical(np.full(size, 1 / size)).expand([500]))
        means = normal("x", size) + 4 * np.arange(size)
        sample("y", dist.Normal(means[z], 1), obs=4 * (np.arange(500) % size) + noise(500))

    return model, {}, ["x"]


def students(loc: Any, sd: Any) -> Any:
    return dist.StudentT(4, loc, sd)


def neighbour(size: int) -> Job:
    """Coefficients with a closed form, whose predictors are correlated with those of 20 without."""
    X = (noise(300, size + 20) + noise(300, 5) @ noise(5, size + 20)) / size**0.5

    def model() -> None:
        bent = sample("bent", dist.Logistic(0, 0.5).expand([20]))
        sample("y", dist.Normal(X @ jnp.append(bent, normal("x", size)), 1), obs=noise(300))

    return model, {}, ["x", "bent"]


def walks(law: Callable[[Any], Any], y: np.ndarray, scales: int, order: int) -> Job:
    def model() -> None:
        s = sample("s", dist.HalfNormal(0.3).expand([scales, 1]))
        x = sample("x", dist.ImproperUniform(dist.constraints.real, (), y.shape[-2:]))
        factor("walk", dist.Normal(0, s).log_prob(jnp.diff(x, order, prepend=0)))
        sample("y", law(x), obs=y)

    return model, {}, ["s"]


def counted_walks(count: int) -> Job:
    """A shared intercept joins them, so their scales cannot move all at once."""
    y = np.random.default_rng(0).poisson(np.exp(np.cumsum(0.1 * noise(count, 100), axis=1)))
    return walks(lambda x: dist.Poisson(jnp.exp(x + sample("mu", dist.Normal()))), y, count, 1)


def noisy_walks(length: int, order: int) -> Job:
    y = np.cumsum(0.2 * noise(512 // length, length), axis=1) + noise(3, 512 // length, length)
    return walks(lambda x: dist.Normal(x, 1), y, 1, order)


def counted_process(size: int) -> Job:
    kernel = np.exp(-(np.subtract.outer(*[np.linspace(0, 9, size)] * 2) ** 2)) + 0.01 * np.eye(size)
    root = np.linalg.cholesky(kernel)
    y = np.random.default_rng(0).poisson(np.exp(1 + root @ noise(size)))

    def model() -> None:
        x = sample("x", dist.MultivariateNormal(1, scale_tril=scale("s") * root))
        sample("y", dist.Poisson(jnp.exp(x)), obs=y)

    return model, {}, ["s", "x"]


def saturated(rows: int) -> Job:
    group = np.arange(rows) % 200

    def model() -> None:
        mean = sample("mu", dist.Normal()) + normal("x", 200, scale("s"))[group]
        sample("y", dist.Normal(mean, scale("e")), obs=0.5 * noise(200)[group] + noise(rows))

    return model, {}, ["s", "e"]


def bordered(width: int) -> Job:
    """Group effects beside coefficients of predictors that vary mostly between the groups."""
    group = np.arange(900) % 150
    X = (noise(150, width)[group] + 0.5 * noise(900, width)) / width**0.5

    def model() -> None:
        mean = X @ normal("b", width) + normal("x", 150, scale("s"))[group]
        sample("y", dist.Normal(mean, 1), obs=noise(150)[group] + noise(900))

    return model, {}, ["b", "s"]


def uneven_noise(size: int) -> Job:
    X = (noise(2 * size, size) + noise(2 * size, 40) @ noise(40, size)) / size**0.5

    def model() -> None:
        sd = jnp.exp(sample("slope", dist.Normal(0, 0.3)) * noise(2 * size, 1)[:, 0])
        sample("y", dist.Normal(X @ normal("x", size), sd), obs=X @ noise(size) + noise(2 * size))

    return model, {}, ["x"]


def smooth(size: int) -> Job:
    """A Gaussian process, written in its standard normals."""
    place = np.linspace(0, 4, size)
    root = np.linalg.cholesky(np.exp(-((place - place[:, None]) ** 2)) + 0.01 * np.eye(size))

    def model() -> None:
        f = deterministic("f", root @ normal("x", size))
        sample("y", dist.Logistic(f, 1), obs=root @ noise(size) + 1.8 * noise(size, 1)[:, 0])

    return model, {}, ["f"]


def lattice(side: int) -> Job:
    """A cube's factor takes about `side ** 6` steps."""
    return linked(side**3, lambda i: [(i + side**k) % side**3 for k in range(3)])


def switching(states: int) -> Job:
    """A hidden chain whose moves depend on a covariate."""

    def model() -> None:
        stay = sample("stay", dist.Normal(2, 1)) + sample("slope", dist.Normal()) * noise(300)
        means = normal("x", states, 0.3) + 3 * np.arange(states)

        def step(last: Any, inputs: Any) -> Any:
            z = sample("z", dist.Categorical(logits=inputs[0] * (jnp.arange(states) == last)))
            sample("y", dist.Normal(jnp.asarray(means)[z], 1), obs=inputs[1])
            return z, None

        scan(step, 0, (stay, 3 * (np.arange(300) // 8 % states) + noise(300, 1)[:, 0]))

    return model, {}, ["stay", "x"]


def coins(states: int) -> Job:
    def model() -> None:
        chances = np.linspace(0.3, 0.7, int(np.log2(states)))
        x = sample("x", dist.Bernoulli(chances).expand([50, len(chances)]))
        sample("y", dist.Normal(x.sum(axis=1), 0.1), obs=np.full(50, 2.0))

    return model, {}, ["x"]


def forcing(*rules: str) -> Any:
    return tuple({"force": {"x": rule}} for rule in rules)


def without(*ids: str) -> Any:
    return ({"rules": [rule for rule in gj.rules.DEFAULT if rule.id not in ids]},) * 2


COMPARISONS = {
    "fitted": Comparison("FITTED_DIMENSIONS", logistic),
    "labels": Comparison("LABELS_PER_DIMENSION", hidden_chain),
    "sliced": Comparison("SLICED_ELEMENTS", independent, forcing("hamiltonian", "slice")),
    "parent": Comparison("INTERWOVEN_PARENT", several_scales),
    "effects": Comparison("INTERWOVEN_EFFECTS", lambda n: effects(students, [n], 3 * n)),
    "small": Comparison("SMALL_SITE", lambda n: effects(dist.Normal, [n], 10 * n)),
    "table": Comparison("CELLS_PER_ROW", lambda n: effects(dist.Normal, [400, 300], 120_000 // n)),
    "colours": Comparison(
        "DENSE_GAUSSIAN",
        lambda n: linked(n, lambda i: np.random.default_rng(0).integers(n, size=(5, n))),
        sizes=(400, 1200),
        zeroed=("FILL",),
    ),
    "values": Comparison("FEW_VALUES", labels),
    "passes": Comparison(
        "ROWS_PER_PASS",
        lambda n: WORKLOADS["horseshoe"](np.random.default_rng(0), n / 100),
        sizes=(100,),
    ),
    "neighbour": Comparison(
        "NEIGHBOUR",
        neighbour,
        without("integrate-out", "fitted-proposal", "whitening"),
    ),
    "adapted": Comparison("UNSPLIT_PARENTS", counted_walks, sizes=(4, 6)),
    "elliptical": Comparison(
        "ELLIPTICAL_DIMENSIONS", smooth, forcing("coordinate-slice", "elliptical-slice")
    ),
    "dense": Comparison(
        "DENSE_GAUSSIAN", uneven_noise, forcing("gaussian", "hamiltonian"), (150, 600)
    ),
    "border": Comparison("BORDER", bordered, sizes=(48, 128)),
    "fill": Comparison("FILL", lattice, sizes=(7, 12)),
    "crossed": Comparison(
        "CROSSED_FILL", lambda n: effects(dist.Normal, [300, 300], n), sizes=(450, 750)
    ),
    "band": Comparison("JOINED", lambda n: noisy_walks(n, order=2), sizes=(4, 8)),
    "chain": Comparison("JOINED", lambda n: noisy_walks(n, order=1)),
    "process": Comparison("SPARSE_AS_DENSE", counted_process),
    "saturated": Comparison(
        "SATURATED", saturated, without("sufficient-statistics", "scatter-matrix"), (250, 800)
    ),
    "states": Comparison("FEW_STATES", switching),
    "joint": Comparison("JOINT_STATES", coins),
}


def rate(job: Job, options: dict[str, Any]) -> tuple[float, str]:
    """And the plan's methods."""
    model, data, kept = job
    sampler = gj.derive(model, data, **options)
    short = {"num_chains": 1, "num_warmup": 400, "num_samples": 10}
    fit, count = gj.sample(0, sampler, keep=kept, progress=False, **short), 300
    while True:
        began, before = time.process_time(), fit.num_samples
        fit = fit.extend(count, progress=False)
        seconds = time.process_time() - began
        if seconds > SECONDS / 2 or count > 20_000:
            break
        count = int(count * min(SECONDS / seconds, 20))
    ess = min(np.min(gj.diagnostics.ess_bulk(x[:, before:])) for x in fit.draws.values())
    return ess / seconds, "; ".join(dict.fromkeys(block.method for block in sampler.plan))


def compare(name: str) -> None:
    figure, job, sides, sizes, zeroed = COMPARISONS[name]
    value = getattr(gj.rules.costs, figure)
    moved = (8 * value, value // 4) if sides[0] == sides[1] else (value, value)
    for size in sizes or (value // 2, 2 * value):
        found = []
        for options, own in zip(sides, moved, strict=True):
            with mock.patch.multiple(gj.rules.costs, **dict.fromkeys(zeroed, 0), **{figure: own}):
                found.append(rate(job(size), options))
        (first, second), methods = zip(*found, strict=True)
        cells = name, f"{figure} = {value}", size, f"{first:,.0f}", f"{second:,.0f}"
        print(*cells, f"{first / second:.2f}", *methods, sep=" | ", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", gj.ConvergenceWarning)
    print("Comparison | Figure | Size | ESS/s with the figure raised | Lowered | Ratio | Methods")
    for name in sys.argv[1:] or COMPARISONS:
        compare(name)
