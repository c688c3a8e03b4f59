"""`gibbs-jax sample`: run the sampler and write its results."""

import sys
from argparse import Namespace
from pathlib import Path

import jax
import numpy as np

import gibbs_jax as gj
from gibbs_jax.cli.inputs import describe_arguments, load_arguments, load_model
from gibbs_jax.diagnostics import plot_path
from gibbs_jax.diagnostics.plots import KINDS

EXIT_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}
DOTS_PER_INCH = 110


def sample_command(options: Namespace) -> int:
    if not options.no_cache:
        gj.use_compilation_cache()
    # Arrays that the model's file makes as it loads must be float64 too.
    with jax.enable_x64(True):
        model = load_model(options.model)
        data = load_arguments(model, options)
        if options.plots:
            options.plots.mkdir(parents=True, exist_ok=True)
        start = {site: np.asarray(value) for site, value in options.start}
        sampler = gj.derive(model, data, init=start or None)

    print(f"Model {options.model}: {describe_arguments(model, data)}\n")
    if options.plan:
        print(sampler.plan, end="\n\n", flush=True)
    fit = gj.sample(
        options.seed,
        sampler,
        num_samples=options.draws,
        num_warmup=options.warmup,
        num_chains=options.chains,
        thinning=options.thinning,
        keep=options.keep,
        progress=sys.stderr.isatty(),
    )
    summary = fit.summary()
    print(summary.to_text(max_rows=None) if options.all_rows else summary, flush=True)
    if fit.interrupted:
        raise KeyboardInterrupt
    if options.plots:
        _write_plots(fit, [site for block in sampler.plan for site in block.sites], options.plots)
    if not options.cross_check:
        return 0

    report = gj.cross_check(options.seed + 2**32, model, data, fit)
    print(f"\n{report}")
    if options.plots and report.nuts_draws:
        report.plot().savefig(options.plots / "cross_check.png", dpi=DOTS_PER_INCH)
    return EXIT_STATUS[report.verdict]


def _write_plots(fit: "gj.Fit", updates: list[str], folder: Path) -> None:
    figures = {kind: fit.plot(kind) for kind in KINDS}
    scalars = {site for site in updates if site in fit.draws and fit.draws[site].ndim == 2}
    if fit.thinning == 1 and len(updates) == 2 and len(scalars) == 2:
        figures["path"] = plot_path(fit.draws, updates)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=DOTS_PER_INCH)
    print(f"Wrote {', '.join(f'{name}.png' for name in figures)} in {folder}", file=sys.stderr)
