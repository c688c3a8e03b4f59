"""Models whose coefficients or effects are normal given a few unknowns."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from generated.parts import Case
from generated.reference import Gaussian, choose
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special


def _reduced(X, y):
    return np.linalg.qr(np.c_[X, y], "r")


def _root(*blocks):
    """The root of a diagonal precision, from pairs of an sd and a number of elements."""
    sds = np.broadcast_arrays(*(np.reshape(sd, (-1, 1)) for sd, _ in blocks))
    diagonal = 1 / np.repeat(np.hstack(sds), [size for _, size in blocks], 1)
    return diagonal[:, None] * np.eye(diagonal.shape[1])


def _case(model, data, given, name_parts, **more):
    def rest(values, count, rng):
        return name_parts(given(values).draw(count, rng), values)

    return Case(model, data, lambda values: given(values).log_evidence, rest, **more)


def regression(d):
    twist = d.twisted("collinear", "conflict", "units", "tiny", "uncentred", "missing")
    rows, columns = d.pick(12, 50, 200, 1000), d.pick(2, 3, 5, 8)
    X, b = d.design(rows, columns), d.unit * d.rng.normal(size=columns)
    width = d.prior_unit * (1 if twist == "conflict" else d.pick(2.5, 10, 1000))
    b[0] += d.rng.uniform(5, 30) * (twist == "conflict")
    y = X @ b + d.unit * d.rng.normal(size=rows)
    noise = d.sd("noise", d.unit) if d.pick(*["unknown-noise"] * 5, "known") != "known" else None
    ridge = d.sd("ridge", d.unit) if d.pick("ridge", "fixed", "fixed") == "ridge" else None
    spelling, observe = d.pick("matrix", "sum", "scalars"), d.observe()
    if twist == "missing":
        y[1::5] = np.nan
    seen = ~np.isnan(y)
    reduced = _reduced(X[seen], y[seen])

    def model(X, y):
        slopes = dist.Normal(0, ridge() if ridge else width)
        mean = sample("a", dist.Normal(0, width))
        if spelling == "scalars":
            b = [sample(f"b{j}", slopes) for j in range(1, columns)]
            numpyro.deterministic("b", jnp.stack(b))
            mean += sum(slope * X[:, j] for j, slope in enumerate(b))
        else:
            b = sample("b", slopes.expand([columns - 1]))
            mean += X @ b if spelling == "matrix" else jnp.sum(X * b, -1)
        observe(dist.Normal(mean, noise() if noise else d.unit), y)

    def given(v):
        root = _root((width, 1), (ridge(v) if ridge else width, columns - 1))
        return Gaussian(reduced, seen.sum(), noise(v) if noise else d.unit, root)

    return _case(
        model,
        {"X": X[:, 1:], "y": y},
        given,
        lambda b, _: {"a": b[:, :1], "b": b[:, 1:]},
        view=lambda draws: draws | {"fitted": draws["a"] + draws["b"] @ X[:1, 1:].T},
        unimodal=twist != "conflict",
    )


def hierarchy(d):
    twist = d.twisted("conflict", "units", "tiny", "no-spread")
    layout = d.pick("intercepts", "intercepts", "meta-analysis", "crossed", "nested", "slopes")
    groups = d.pick(5, 8, 20) if layout in ("intercepts", "meta-analysis") else 6
    rows = groups * (1 if layout == "meta-analysis" else d.pick(3, 10, 30))
    group = np.r_[np.arange(groups), d.form.integers(groups, size=rows - groups)]
    factors = {"u": (group, np.ones(rows), groups)}
    if layout == "slopes":
        factors["w"] = group, d.rng.normal(size=rows), groups
    elif layout == "crossed":
        factors["w"] = d.form.integers(5, size=rows), np.ones(rows), 5
    elif layout == "nested":
        factors["w"] = 2 * group + np.arange(rows) % 2, np.ones(rows), 2 * groups
    Z = np.hstack([np.eye(size)[index] * x[:, None] for index, x, size in factors.values()])
    spread = d.unit * (0.02 if twist == "no-spread" else d.rng.uniform(0.4, 2))
    errors = d.rng.uniform(0.5, 2, rows) if layout == "meta-analysis" else np.ones(rows)
    mean = d.rng.uniform(8, 30) if twist == "conflict" else d.rng.normal() * d.unit
    y = mean + Z @ d.rng.normal(0, spread, Z.shape[1]) + d.rng.normal(0, d.unit * errors)
    width = d.prior_unit * (1 if twist == "conflict" else d.pick(5, 100))
    sds = {name: d.sd(f"sd_{name}", spread) for name in factors}
    noise = None if layout == "meta-analysis" else d.sd("noise", d.unit)
    spelling, observe = d.pick("about-the-mean", "about-zero", "non-centred"), d.observe()
    reduced = _reduced(np.c_[np.ones(rows), Z] / errors[:, None], y / errors)

    def model(y):
        mu, total = sample("mu", dist.Normal(0, width)), 0
        for name, (index, x, size) in factors.items():
            sd, centre = sds[name](), mu if name == "u" else 0
            with numpyro.plate(f"{name}_levels", size):
                if spelling == "about-the-mean":
                    effect = sample(name, dist.Normal(centre, sd))
                elif spelling == "about-zero":
                    effect = centre + sample(f"{name}_offset", dist.Normal(0, sd))
                else:
                    effect = centre + sd * sample(f"{name}_raw", dist.Normal())
            if spelling != "about-the-mean":
                numpyro.deterministic(name, effect)
            total += effect[index] * x if layout == "slopes" and name == "w" else effect[index]
        observe(dist.Normal(total, noise() if noise else d.unit * errors), y)

    def given(v):
        root = _root((width, 1), *((sds[name](v), size) for name, (*_, size) in factors.items()))
        return Gaussian(reduced, rows, noise(v) if noise else d.unit, root)

    def name_parts(b, _):
        second = {"w": b[:, 1 + groups :]} if "w" in factors else {}
        return {"mu": b[:, :1], "u": b[:, :1] + b[:, 1 : 1 + groups], **second}

    return _case(model, {"y": y}, given, name_parts, unimodal=twist != "conflict")


def state_space(d):
    twist = d.twisted("units", "missing")
    length, spelling = d.pick(12, 24), d.pick("scan", "innovations", "library")
    is_walk = spelling != "scan" or d.pick("walk", "autoregression") == "walk"
    slope = 1 if is_walk else d.rng.uniform(0.3, 0.95)
    path = np.zeros(length)
    for t in range(length):
        path[t] = slope * path[t - 1] + d.unit * d.rng.normal()
    y = path + d.unit * d.rng.normal(0, 0.7, length)
    drift, noise = d.sd("drift", d.unit), d.sd("noise", 0.7 * d.unit)
    rho, observe = None if is_walk else d.chance("rho", slope), d.observe()
    if twist == "missing":
        y[2::4] = np.nan
    seen = ~np.isnan(y)

    def model(y):
        sd, slope = drift(), rho() if rho else 1.0

        def step(previous, _):
            x = sample("x", dist.Normal(slope * previous, sd))
            return x, x

        if spelling == "scan":
            _, x = scan(step, 0.0, None, length=length)
        elif spelling == "library":
            x = sample("x", dist.GaussianRandomWalk(sd, length))
        else:
            shocks = sample("shocks", dist.Normal().expand([length]))
            x = numpyro.deterministic("x", sd * jnp.cumsum(shocks))
        observe(dist.Normal(x, noise()), y)

    def given(v):
        root = np.eye(length) - (rho(v)[..., None] if rho else 1) * np.eye(length, k=-1)
        rows = np.c_[np.eye(length), y][seen]
        return Gaussian(rows, seen.sum(), noise(v), root / drift(v)[..., None])

    return _case(model, {"y": y}, given, lambda x, _: {"x": x})


def wave(d):
    """A frequency has a narrow mode among many. Even spacing gives it an alias of equal mass."""
    twist = d.twisted("wide-band", "aliased")
    rows, top = d.pick(30, 60), {"plain": 1.0, "wide-band": 10.0, "aliased": 2 * np.pi}[twist]
    t = np.arange(rows) * 1.0 if twist == "aliased" else np.sort(d.rng.uniform(0, rows, rows))
    truth = d.rng.uniform(0.1, 0.45 if twist == "aliased" else 0.9)
    y = 1.5 * np.sin(top * truth * t + d.rng.uniform(0, 6)) + d.rng.normal(0, 0.8, rows)
    share, noise, observe = d.chance("share", truth), d.sd("noise", 0.8), d.observe()

    def model(t, y):
        angle, b = top * share() * t, sample("b", dist.Normal(0, 2).expand([2]))
        observe(dist.Normal(b[0] * jnp.sin(angle) + b[1] * jnp.cos(angle), noise()), y)

    def given(v):
        angle = top * share(v) * t
        columns = np.stack([np.sin(angle), np.cos(angle), 0 * angle + y], -1)
        return Gaussian(columns, rows, noise(v), _root((2.0, 2)))

    more = {"other_modes": [{"share": 1 - truth}], "unimodal": False}
    return _case(model, {"t": t, "y": y}, given, lambda b, _: {"b": b}, **more)


def selection(d):
    twist = d.twisted("collinear", "only-together")
    rows, columns, slab = d.pick(40, 300), d.pick(3, 5), d.pick(1.0, 10.0)
    X, b = d.design(rows, columns + 1)[:, 1:], d.rng.normal(0, 0.5, columns)
    b[1:-1] = 0
    if twist == "only-together":
        X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
        b[:2] = -5, 5
    y = X @ b + d.rng.normal(size=rows)
    is_product = d.pick("product", "spike") == "product"
    noise, share, observe = d.sd("noise", 1.0), d.chance("share", 0.4), d.observe()
    subsets = np.array(list(itertools.product([0, 1], repeat=columns)))
    sds, reduced = np.where(subsets, slab, 0 if is_product else 0.02), _reduced(X, y)
    bases, singular, _ = np.linalg.svd(reduced[:, :-1] * sds[:, None])
    spectra, squares = np.c_[singular**2, 0 * sds[:, 0]], (reduced[:, -1] @ bases) ** 2

    def model(X, y):
        included = sample("included", dist.Bernoulli(share()).expand([columns]))
        if is_product:
            b = included * sample("slab", dist.Normal(0, slab).expand([columns]))
            numpyro.deterministic("b", b)
        else:
            b = sample("b", dist.Normal(0, jnp.where(included, slab, 0.02)))
        observe(dist.Normal(X @ b, noise()), y)

    def by_subset(v):
        variances, size = spectra + noise(v)[..., None] ** 2, subsets.sum(1)
        log_prior = size * np.log(share(v)) + (columns - size) * np.log1p(-share(v))
        fit = (np.log(variances) + squares / variances).sum(-1) / 2
        return log_prior - fit - (rows - columns - 1) * np.log(noise(v))

    def rest(v, count, rng):
        chosen = choose(by_subset(v), rng)
        scaled = reduced * np.c_[sds[chosen], np.ones(count)][:, None]
        standard = Gaussian(scaled, rows, noise(v), np.eye(columns)).draw(count, rng)
        return {"included": subsets[chosen], "b": sds[chosen] * standard}

    def log_likelihood(v):
        return special.logsumexp(by_subset(v), 1)

    return Case(model, {"X": X, "y": y}, log_likelihood, rest, unimodal=False)
