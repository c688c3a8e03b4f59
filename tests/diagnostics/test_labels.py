import numpy as np
import pytest

from gibbs_jax.diagnostics import convergence_problems, plot, summarize
from gibbs_jax.labels import Labels

RNG = np.random.default_rng(0)
APART = np.arange(4)[:, None]
DRAWS = {
    "beta": RNG.normal(size=(4, 200, 3)) + APART[..., None] * [0, 3, 0],
    "grid": RNG.normal(size=(4, 200, 2, 3)),
    "raw": RNG.normal(size=(4, 200)) + 3 * APART,
}
LABELS = Labels(
    dims={"beta": ("term",), "grid": ("row", "term")},
    coords={"term": ("1", "age", "g[T.a,b]")},
    priors={"beta[age]": "Normal(0, 2.5) for <all>"},
    hidden=("raw",),
)


def test_the_summary_names_elements_hides_working_sites_and_prints_priors():
    summary = summarize(DRAWS, labels=LABELS)
    frame = summary.to_frame()
    assert list(frame.index[:4]) == ["beta[1]", "beta[age]", "beta[g[T.a,b]]", "grid[0,1]"]
    assert frame.loc["grid[1,age]", "mean"] == pytest.approx(DRAWS["grid"][..., 1, 1].mean())
    assert "raw" not in str(summary)
    assert "beta[age] ~ Normal(0, 2.5) for <all>" in str(summary)
    assert "for &lt;all&gt;" in summary._repr_html_()
    assert list(summarize(DRAWS, sites="raw", labels=LABELS).statistics) == ["raw"]


def test_labels_that_do_not_fit_are_not_applied():
    frame = summarize({"beta": DRAWS["beta"][..., 1:]}, labels=LABELS).to_frame()
    assert list(frame.index) == ["beta[0]", "beta[1]"]


def test_warnings_name_elements_and_skip_working_sites():
    (line,) = convergence_problems(DRAWS, labels=LABELS)
    assert "beta[age] has not mixed" in line
    assert len(convergence_problems(DRAWS)) == 2


@pytest.mark.parametrize(("name", "index"), [("g[T.a,b]", 2), ("1", 0), ("2", 2)])
def test_an_element_is_found_by_its_label_before_its_position(name, index):
    line = plot(DRAWS, sites=f"beta[{name}]", labels=LABELS).axes[0].lines[0]
    np.testing.assert_array_equal(line.get_ydata(), DRAWS["beta"][0, :, index])


def test_the_order_puts_sites_first_and_drops_none():
    labels = Labels(order=("raw", "absent", "grid"))
    assert list(summarize(DRAWS, labels=labels).statistics) == ["raw", "grid", "beta"]
    assert plot(DRAWS, labels=labels).axes[0].get_title() == "Trace of raw"


def test_the_summary_gives_an_element_by_its_name():
    summary = summarize(DRAWS, labels=LABELS)
    assert summary["beta[age]"]["mean"] == pytest.approx(DRAWS["beta"][..., 1].mean())
    with pytest.raises(KeyError, match="The sites are beta, grid"):
        summary["age"]
    with pytest.raises(ValueError, match="Name the whole site, 'beta'"):
        summarize(DRAWS, sites="beta[age]", labels=LABELS)
