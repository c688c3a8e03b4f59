import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import lfilter

from gibbs_jax.diagnostics import convergence_problems


def autoregression(rng, shape, memory):
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - memory**2)
    return lfilter([1], [1, -memory], noise, axis=1)


def shifted(rng, x):
    x[0] += 3
    return x


def wider(rng, x):
    x[0] *= 8
    return x


def frozen(rng, x):
    x[-1] = 0.01
    return x


def drifting(rng, x):
    return x + np.linspace(0, 3, x.shape[1])


def slow(rng, x):
    return autoregression(rng, x.shape, 0.995)


def shifted_with_heavy_tails(rng, x):
    return shifted(rng, rng.standard_cauchy(x.shape) / 2)


def tiny_and_slow(rng, x):
    return 1e-200 * slow(rng, x)


def infinite(rng, x):
    x[0, 100:] = np.inf
    return x


@pytest.fixture(scope="module")
def healthy():
    return autoregression(np.random.default_rng(0), (4, 1000, 2000), 0.7)


def test_thousands_of_healthy_elements_raise_no_alarm(healthy):
    assert convergence_problems({"x": healthy}) == []
    assert convergence_problems({"heavy": np.sinh(3 * healthy[..., :500])}) == []
    assert convergence_problems({"rare": healthy > 3, "spiked": np.maximum(healthy - 1, 0)}) == []


@pytest.mark.parametrize(
    "fault",
    [shifted, wider, frozen, drifting, slow, shifted_with_heavy_tails, tiny_and_slow, infinite],
)
def test_one_bad_element_is_found_among_thousands(healthy, fault):
    rng = np.random.default_rng(1)
    values = healthy.copy()
    for index in rng.choice(2000, 5):
        values[..., index] = fault(rng, healthy[..., index].copy())
        (problem,) = convergence_problems({"fine": healthy[..., 0], "x": values})
        assert problem.startswith(f"Site 'x': x[{index}] ")
        assert convergence_problems({"x": values[..., index]})
        values[..., index] = healthy[..., index]


@pytest.mark.parametrize("shape", [(1, 1000), (1, 10**6), (2, 501), (64, 500), (4096, 100)])
def test_any_number_of_chains_can_pass_and_fail(shape):
    rng = np.random.default_rng(2)
    values = autoregression(rng, shape, 0.4)
    assert convergence_problems({"x": values}) == []
    assert convergence_problems({"x": drifting(rng, values)})
    assert convergence_problems({"x": frozen(rng, values.copy())})
    if shape[0] > 1:
        values[1] += 6
        assert convergence_problems({"x": values})


def test_constants_are_faults_only_when_a_continuous_site_never_moves(healthy):
    correlation = np.ones((4, 1000, 2, 2))
    correlation[..., 0, 1] = correlation[..., 1, 0] = np.tanh(healthy[..., 0])
    correlation[0, :, 1, 1] -= np.finfo(float).eps
    labels = np.zeros((4, 1000, 30), int)
    assert convergence_problems({"correlation": correlation, "z": labels}) == []
    assert "never moved" in convergence_problems({"x": np.full((4, 1000, 30), 0.3)})[0]
    labels[2, :, 17] = 1
    assert "z[17] is stuck at different values" in convergence_problems({"z": labels})[0]


def test_a_run_too_short_to_judge_says_so(healthy):
    assert "too few" in convergence_problems({"x": healthy[:, :5, 0]})[0]
    assert "ESS" in convergence_problems({"x": healthy[:, :12, 0]})[0]


def test_healthy_draws_import_nothing_heavy():
    script = (
        "import sys, numpy, gibbs_jax.diagnostics as d\n"
        "assert not d.convergence_problems({'x': numpy.random.default_rng(0).random((4, 1000))})\n"
        "assert not {'scipy', 'pandas', 'matplotlib', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
