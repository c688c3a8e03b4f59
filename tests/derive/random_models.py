"""Random NumPyro models, each of which knows which of its sites are conjugate.

A model is grown from its likelihood upwards. A parameter is a function from the dict of site
values to an array, and asking for one declares the sites that it needs.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import special
from numpyro import handlers
from numpyro.contrib.control_flow import scan

# For a site x such that x**k is a precision or a rate: ways to write that, and its inverse root.
RATES = {
    1: [lambda x: x, lambda x: 2.0 * x, lambda x: 1 / (1 / x), lambda x: jnp.sqrt(x) ** 2],
    -1: [lambda x: 1 / x, lambda x: x**-1.0, jnp.reciprocal],
    -2: [lambda x: 1 / x**2, lambda x: x**-2, lambda x: 1 / (x * x), lambda x: jnp.square(1 / x)],
}
SDS = {
    1: [
        lambda x: 1 / jnp.sqrt(x),
        lambda x: x**-0.5,
        lambda x: jnp.sqrt(1 / x),
        jax.lax.rsqrt,
        lambda x: jnp.power(3 * x, -1 / 2),
        lambda x: jnp.exp(-0.5 * jnp.log(x)),
    ],
    -1: [jnp.sqrt, lambda x: x**0.5, lambda x: jnp.sqrt(x / 4), lambda x: 1 / jnp.sqrt(1 / x)],
    -2: [lambda x: x, lambda x: x / 3, lambda x: jnp.sqrt(x**2)],
}
BENT_POSITIVES = [
    lambda x: x + 0.5,
    lambda x: jnp.maximum(x, 0.9),
    lambda x: x**1.5,
    lambda x: jnp.where(x > 1, x, 2 * x),
    lambda x: x + x.mean(),
    lambda x: x / (0.1 + x.sum()),
    lambda x: x * x.ravel()[0],
    jax.nn.softplus,
]
BENT_LOCATIONS = [
    jnp.abs,
    jnp.tanh,
    lambda x: x * x,
    lambda x: jnp.clip(x, -0.3, 0.3),
    lambda x: x * (x > 0),
    lambda x: x + jnp.floor(x),
    lambda x: x + jax.lax.stop_gradient(x),
    lambda x: x * x.ravel()[0],
    lambda x: x + jnp.array([0.0, 1.0])[(x > 0).astype(int)],
]
BENT_PROBABILITIES = [lambda p: p / 2, lambda p: p * p, lambda p: 0.1 + 0.8 * p, jnp.sqrt]
LINKS = [
    jax.nn.sigmoid,
    special.ndtr,
    lambda x: 1 / (1 + jnp.exp(-x)),
    lambda x: jnp.exp(x) / (1 + jnp.exp(x)),
    lambda x: 1 - jnp.exp(-jnp.exp(x)),
]


class RandomModel:
    """Call it with `**self.data`. `conjugate` holds the sites that must get an exact step."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.rows, self.groups = self.pick([*[(4, 3), (6, 3)] * 6, (24, 3), (72, 18)])
        self.statements, self.data, self.conjugate, self.reusable = [], {}, set(), {}
        self.labels = None
        for _ in range(self.pick([1] * 7 + [2])):
            self.pick(self.likelihoods())()
        if not self.reusable:
            self.normal()

    def __call__(self, **data):
        values = dict(data)
        for statement in self.statements:
            statement(values)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    # Sites

    def site(self, prior, shape=(), conjugate=True):
        name, by_plate = f"x{len(self.statements)}", self.chance(0.5)

        def statement(v):
            if by_plate and shape:
                with numpyro.plate(f"{name}_plate", shape[0]):
                    v[name] = numpyro.sample(name, prior(v))
            else:
                v[name] = numpyro.sample(name, prior(v).expand(shape).to_event(len(shape)))

        self.statements.append(statement)
        self.conjugate |= {name} if conjugate else set()
        return name

    def shared(self, kind, size, make):
        """A new site, or sometimes an earlier one of the same kind."""
        earlier = self.reusable.setdefault((kind, size), [])
        if not earlier or self.chance(0.6):
            earlier.append(make())
            return earlier[-1]
        return self.pick(earlier)

    def spread(self, kind, make, size, scalar=False):
        """A site's name, and a function that lays its elements out over `size` rows."""
        how = "scalar" if scalar else self.pick(["scalar", "index", "index", "labels", "own"])
        if how == "scalar" or (size != self.rows and how != "own"):
            return self.shared(kind, (), lambda: make(())), lambda x, v: x
        if how == "own" and size <= 6:
            arrange = self.pick([lambda x: x, jnp.flip, lambda x: jnp.roll(x, 1)])
            return self.shared(kind, size, lambda: make((size,))), lambda x, v: arrange(x)
        if size != self.rows:
            return self.shared(kind, (), lambda: make(())), lambda x, v: x
        if how == "labels":
            z = self.label_site()
            return self.shared(kind, 3, lambda: make((3,))), lambda x, v: x[v[z]]
        group = self.rng.integers(self.groups, size=size)
        arrange = self.pick(
            [
                lambda x: x[group],
                lambda x: jnp.take(x, group),
                lambda x: x[group - self.groups],
                lambda x: jnp.resize(x, size),
                lambda x: jnp.where(group == 0, x[0], x[1]),
                lambda x: jnp.broadcast_to(x[0], size).at[1:3].set(x[1:3]),
                lambda x: jnp.stack([x[2], x[0], x[1]])[group % 3],
            ]
        )
        name = self.shared(kind, self.groups, lambda: make((self.groups,)))
        return name, lambda x, v: arrange(x)

    def parameter(self, name, lay_out, spelling, bends):
        """A spelled site, laid out before or after, and now and then bent out of conjugacy."""
        bend = self.pick(bends) if self.chance(0.15) else None
        self.conjugate -= {name} if bend else set()
        spell_first = self.chance(0.5)

        def value(v):
            x = bend(v[name]) if bend else v[name]
            return lay_out(spelling(x), v) if spell_first else spelling(lay_out(x, v))

        return value

    def label_site(self):
        if self.labels is None:
            self.labels = self.markov_labels() if self.chance(0.35) else self.independent_labels()
        return self.labels

    def independent_labels(self):
        weights = self.site(lambda v: dist.Dirichlet(np.array([1.0, 0.5, 2.0])))
        prior = self.pick(
            [
                lambda v: dist.Categorical(v[weights]),
                lambda v: dist.Categorical(logits=jnp.log(v[weights])),
                lambda v: dist.DiscreteUniform(0, 2),
                lambda v: dist.Binomial(2, 0.4),
            ]
        )
        return self.site(prior, (self.rows,))

    def markov_labels(self):
        transition = self.site(lambda v: dist.Dirichlet(np.array([2.0, 1.0, 1.5])), (3,))
        name = f"x{len(self.statements)}"

        def statement(v):
            def step(before, _):
                now = numpyro.sample(name, dist.Categorical(v[transition][before]))
                return now, now

            v[name] = scan(step, 0, None, length=self.rows)[1]

        self.statements.append(statement)
        self.conjugate.add(name)
        return name

    # Parameters

    def positive(self, spellings, size, scalar=False):
        k = self.pick([1, 1, -1, -2])

        def make(shape):
            if self.chance(0.15):
                foreign = self.pick([dist.LogNormal(0, 1), dist.HalfCauchy(2), dist.HalfNormal(2)])
                return self.site(lambda v: foreign, shape, conjugate=False)
            if k != -2 and shape and self.chance(0.3):
                family, rate = dist.Gamma if k == 1 else dist.InverseGamma, self.rate(0, True)
                return self.site(lambda v: family(2.5, rate(v)), shape)
            priors = {
                1: [dist.Gamma(2, 3), dist.Gamma(0.01, 0.01), dist.Exponential(2), dist.Chi2(3)],
                -1: [dist.InverseGamma(3, 2), dist.InverseGamma(0.1, 0.1)],
                -2: [],
            }[k]
            prior = self.pick([*priors, *priors, dist.Uniform(0.2, 4), dist.Uniform(0, 10)])
            return self.site(lambda v: prior, shape)

        name, lay_out = self.spread(("positive", k), make, size, scalar)
        inner = self.parameter(name, lay_out, self.pick(spellings[k]), BENT_POSITIVES)
        if scalar or self.chance(0.6):
            return inner
        weights = self.rng.uniform(0.5, 2, size)
        return lambda v: weights * inner(v)

    def rate(self, size, scalar=False):
        return self.positive(RATES, size, scalar)

    def sd(self, size, scalar=False):
        if self.chance(0.3):
            fixed = 0.7 if scalar or self.chance(0.5) else self.rng.uniform(0.5, 2, size)
            return lambda v: fixed
        return self.positive(SDS, size, scalar)

    def real_site(self, shape):
        if shape and self.chance(0.4):
            mean, sd = self.real_site(()), self.sd(shape[0], True)
            return self.site(lambda v: dist.Normal(v[mean], sd(v)), shape)
        if self.chance(0.1):
            foreign = self.pick([dist.StudentT(4, 0, 2), dist.Laplace(0, 1), dist.Cauchy(0, 2)])
            return self.site(lambda v: foreign, shape, conjugate=False)
        if not shape and self.chance(0.2):
            bounded = [
                dist.TruncatedNormal(0.3, 2, low=-1.0),
                dist.Uniform(-2, 2),
                dist.HalfNormal(2),
            ]
            prior = self.pick(bounded)
            return self.site(lambda v: prior, conjugate=False)
        return self.site(lambda v: dist.Normal(0.5, 2), shape)

    def summand(self):
        how = self.pick(["effect", "effect", "slope", "matrix", "non-centred", "walk", "product"])
        x = self.rng.normal(0, 0.5, self.rows)
        if how == "matrix":
            design = self.rng.normal(0, 0.5, (self.rows, 3)) * (
                self.rng.random((self.rows, 3)) < 0.8
            )
            b = self.shared("real", 3, lambda: self.real_site((3,)))
            times = self.pick(
                [
                    lambda b: design @ b,
                    lambda b: (design * b).sum(-1),
                    lambda b: jnp.einsum("j,ij->i", b, design),
                    lambda b: design @ jnp.cumsum(b),
                ]
            )
            return lambda v: times(v[b])
        if how == "non-centred":
            sd, group = self.positive(SDS, 0, True), self.rng.integers(self.groups, size=self.rows)
            self.conjugate -= self.used_by(sd)
            eta = self.site(lambda v: dist.Normal(0, 1), (self.groups,))
            return self.pick([lambda v: (sd(v) * v[eta])[group], lambda v: v[eta][group] * sd(v)])
        if how == "walk":
            return self.walk()
        name, lay_out = self.spread("real", self.real_site, self.rows)
        effect = self.parameter(name, lay_out, lambda x: x, BENT_LOCATIONS)
        if how == "product":
            other = self.real_site(())
            return lambda v: effect(v) * v[other]
        return effect if how == "effect" else lambda v: effect(v) * x / 2 - 0.1

    def walk(self):
        sd, rows = self.sd(0, True), self.rows
        if self.chance(0.4):
            name = self.site(lambda v: dist.GaussianRandomWalk(sd(v), rows))
            return lambda v: v[name]
        slope, name = self.real_site(()), f"x{len(self.statements)}"

        def statement(v):
            def step(before, _):
                now = numpyro.sample(name, dist.Normal(0.5 * v[slope] * before, sd(v)))
                return now, now

            v[name] = scan(step, 0.2, None, length=rows)[1]

        self.statements.append(statement)
        self.conjugate.add(name)
        return lambda v: v[name]

    def location(self, conjugate=True):
        summands = [self.summand() for _ in range(self.pick([1, 1, 1, 2, 2]))]

        def total(v):
            return sum(summand(v) for summand in summands)

        self.conjugate -= set() if conjugate else self.used_by(total) - {self.labels}
        return total

    def probability(self):
        if self.chance(0.3):
            link, location = self.pick(LINKS), self.location(conjugate=False)
            return lambda v: link(jnp.tanh(location(v)))

        def make(shape):
            prior = self.pick([dist.Beta(2, 0.5), dist.Uniform(0, 1), dist.Uniform(0.2, 0.9)])
            return self.site(lambda v: prior, shape)

        name, lay_out = self.spread("probability", make, self.rows)
        spelling = self.pick([lambda p: p, lambda p: p, lambda p: 1 - p])
        return self.parameter(name, lay_out, spelling, BENT_PROBABILITIES)

    def used_by(self, parameter):
        """The names that a parameter reads."""
        used = set()

        class Noting(dict):
            def __getitem__(self, name):
                used.add(name)
                return super().__getitem__(name)

        def run():
            values = dict(self.data)
            with handlers.substitute(substitute_fn=_zeros), numpyro.validation_enabled(False):
                for statement in self.statements:
                    statement(values)
            parameter(Noting(values))

        jax.eval_shape(run)
        return used

    # Likelihoods

    def observe(self, family, y, event_dim=0, gaps=True):
        name = f"y{len(self.statements)}"
        mask = self.rng.random(self.rows) < 0.7 if self.chance(0.2) else None
        scale = self.pick([2.5, self.rng.uniform(0.5, 2, self.rows)]) if self.chance(0.15) else None
        if gaps and mask is None and not event_dim and self.chance(0.12):
            y = np.where(np.arange(self.rows) % 4 == 1, np.nan, y)
        self.data[name], in_plate = y, self.chance(0.5)

        def statement(v):
            with contextlib.ExitStack() as stack:
                if in_plate:
                    stack.enter_context(numpyro.plate(f"{name}_plate", self.rows))
                if mask is not None:
                    stack.enter_context(handlers.mask(mask=mask))
                if scale is not None:
                    stack.enter_context(handlers.scale(scale=scale))
                numpyro.sample(name, family(v), obs=v[name])

        self.statements.append(statement)

    def likelihoods(self):
        others = [self.factor, self.foreign, self.multivariate, self.categorical, self.recursion]
        return [*[self.normal] * 4, *[self.with_rate] * 2, *[self.with_probability] * 2, *others]

    def normal(self):
        loc, sd, y = self.location(), self.sd(self.rows), self.rng.normal(size=self.rows)
        if self.chance(0.2):
            self.observe(lambda v: dist.LogNormal(loc(v), sd(v)), np.exp(y))
        else:
            self.observe(lambda v: dist.Normal(loc(v), sd(v)), y)

    def with_rate(self):
        rate, y = self.rate(self.rows), self.rng.gamma(2, 0.5, self.rows) + 0.2
        family, y = self.pick(
            [
                (dist.Poisson, np.floor(2 * y) - (2 * y > 1)),
                (dist.Exponential, y),
                (lambda r: dist.Gamma(1.7, r), y),
                (lambda r: dist.InverseGamma(2.2, r), y),
                (lambda r: dist.Laplace(0.5, 1 / r), y),
                (lambda r: dist.Weibull(r ** (-1 / 1.3), 1.3), y),
                (lambda r: dist.Pareto(0.1, r), y),
                (lambda r: dist.HalfNormal(r**-0.5), y),
            ]
        )
        self.observe(lambda v: family(rate(v)), y)

    def with_probability(self):
        p, y = self.probability(), self.rng.integers(4, size=self.rows)
        family, y = self.pick(
            [
                (dist.Bernoulli, y % 2),
                (lambda p: dist.Bernoulli(logits=special.logit(p)), y % 2),
                (lambda p: dist.Binomial(3, p), y),
                (lambda p: dist.Binomial(3, logits=jnp.log(p) - jnp.log1p(-p)), y),
                (lambda p: dist.NegativeBinomialProbs(2.5, p), y),
                (lambda p: dist.NegativeBinomialLogits(2.5, special.logit(p)), y),
                (lambda p: dist.GammaPoisson(2.5, p / (1 - p)), y),
                (dist.Geometric, y),
            ]
        )
        self.observe(lambda v: family(p(v)), y)

    def categorical(self):
        table = self.site(lambda v: dist.Dirichlet(np.array([0.7, 1.0, 2.0])), (3,))
        self.reusable["simplex", 3] = [table]
        z = self.label_site() if self.chance(0.4) else None
        group, bent = self.rng.integers(3, size=self.rows), self.chance(0.2)
        self.conjugate -= {table} if bent else set()

        def probs(v):
            rows = v[table][v[z] if z else group]
            return 0.1 + 0.7 * rows if bent else rows

        if self.chance(0.5):
            self.observe(lambda v: dist.Categorical(probs(v)), self.rng.integers(3, size=self.rows))
        else:
            y = self.rng.multinomial(4, [0.3, 0.3, 0.4], self.rows)
            self.observe(lambda v: dist.Multinomial(4, probs(v)), y, event_dim=1)

    def multivariate(self):
        fixed, y = np.array([[2.0, 0.6], [0.6, 1.0]]), self.rng.normal(size=(self.rows, 2))
        z = self.label_site() if self.chance(0.4) else None
        group = self.rng.integers(3, size=self.rows)
        mean = self.site(lambda v: dist.MultivariateNormal(np.ones(2), fixed), (3,))
        self.reusable["vector", 3] = [mean]
        how, shape = self.pick(["precision", "covariance", "scalar"]), self.pick([(), (3,)])
        if how == "scalar":
            rate = self.rate(0, True)
            options = [
                lambda v: {"precision_matrix": rate(v) * fixed},
                lambda v: {"covariance_matrix": fixed / rate(v)},
                lambda v: {"scale_tril": np.tril(fixed) / jnp.sqrt(rate(v))},
            ]
        else:
            prior = dist.Wishart if how == "precision" else dist.InverseWishart
            name = self.site(lambda v: prior(4.0, fixed), shape)
            other = "covariance" if how == "precision" else "precision"

            def chosen(x, v):
                return x[v[z] if z else group] if shape else x

            options = [
                lambda v: {f"{how}_matrix": chosen(v[name], v)},
                lambda v: {f"{how}_matrix": 2.0 * chosen(v[name], v)},
                lambda v: {f"{other}_matrix": chosen(jnp.linalg.inv(v[name]), v)},
            ]
        matrix = self.pick(options)
        self.observe(
            lambda v: dist.MultivariateNormal(v[mean][v[z] if z else group], **matrix(v)), y, 1
        )

    def foreign(self):
        loc, sd = self.location(conjugate=False), self.positive(SDS, self.rows)
        self.conjugate -= self.used_by(sd) - {self.labels}
        y = self.rng.integers(1, 4, self.rows).astype(float)
        family = self.pick(
            [
                lambda m, s: dist.StudentT(3, m, s),
                lambda m, s: dist.TruncatedNormal(jnp.tanh(m), s + 0.5, low=0.0),
                lambda m, s: dist.TruncatedNormal(jnp.tanh(m), s + 0.5, low=0.0, high=5.0),
                lambda m, s: dist.TruncatedCauchy(m, s, high=6.0),
                lambda m, s: dist.Poisson(jnp.exp(m) * s),
                lambda m, s: dist.NegativeBinomial2(jnp.exp(m), s),
                lambda m, s: dist.NegativeBinomialProbs(s, jax.nn.sigmoid(jnp.tanh(m))),
                lambda m, s: dist.Gamma(s, jnp.exp(m)),
                lambda m, s: dist.Weibull(jnp.exp(jnp.tanh(m)), jnp.tanh(s)),
                lambda m, s: dist.Uniform(jnp.tanh(m) - 1, 3 + s),
                lambda m, s: dist.Binomial(5, logits=m * s),
                lambda m, s: dist.Normal(m, s * jnp.exp(jnp.tanh(m))),
                lambda m, s: dist.ZeroInflatedPoisson(jax.nn.sigmoid(jnp.tanh(m)), s),
                dist.Cauchy,
                dist.Logistic,
            ]
        )
        self.observe(lambda v: family(loc(v), sd(v)), y, gaps=False)

    def factor(self):
        loc, sd, y = self.location(), self.sd(self.rows), self.rng.normal(size=self.rows)
        # Between bounds a factor may be convex, so it is not promised an exact step.
        self.conjugate -= self.used_by(sd)
        name = f"f{len(self.statements)}"
        log = self.pick(
            [
                lambda v: dist.Normal(loc(v), sd(v)).log_prob(y),
                lambda v: dist.Normal(y, sd(v)).log_prob(loc(v)).sum(),
                lambda v: -0.5 * jnp.sum(((y - loc(v)) / sd(v)) ** 2 + 2 * jnp.log(sd(v))),
            ]
        )
        self.statements.append(lambda v: numpyro.factor(name, log(v)))

    def recursion(self):
        """Observations in a scan, whose mean follows the last one or a smoothed level."""
        slope, shift, sd = self.real_site(()), self.real_site(()), self.sd(0, True)
        self.reusable["real", ()] = [shift]
        name, smooth = f"y{len(self.statements)}", self.chance(0.5)
        self.data[name] = y = self.rng.normal(size=self.rows)
        y[1] = np.nan if self.chance(0.3) else y[1]
        self.conjugate -= {slope} if smooth else set()

        def statement(v):
            def step(before, y):
                mean = v[shift] + 0.4 * v[slope] * before
                now = numpyro.sample(name, dist.Normal(mean, sd(v)), obs=y)
                return (mean + now) / 2 if smooth else now, None

            scan(step, 0.3, jnp.asarray(v[name]))

        self.statements.append(statement)


def _zeros(site):
    if site["type"] == "sample" and site["value"] is None:
        return jnp.zeros(site["fn"].shape(), int if site["fn"].support.is_discrete else float)
    return None
