"""CPU seconds from process start to a PNG, for our plots and for those of ArviZ 1.

python experiments/benchmark_plots.py 10000
"""

import io
import subprocess
import sys
import time

import numpy as np

# ArviZ's function, and the number of elements that ours shows, to which ArviZ is held too.
KINDS = {
    "trace": ("plot_trace_dist", 8),
    "autocorrelation": ("plot_autocorr", 12),
    "rank": ("plot_rank", 12),
    "pair": ("plot_pair", 5),
    "forest": ("plot_forest", 150),
}


def draw(parameters, kind, library):
    draws = {"effect": np.random.default_rng(0).normal(size=(4, 1000, int(parameters)))}
    if library == "ours":
        import gibbs_jax as gj

        gj.diagnostics.plot(draws, kind).savefig(io.BytesIO())
    else:
        import arviz

        function, shown = KINDS[kind]
        tree = arviz.from_dict({"posterior": {"effect": draws["effect"][..., :shown]}})
        plots = getattr(arviz, function)(tree, backend="matplotlib")
        plots.viz["figure"].item().savefig(io.BytesIO())
    print(f"{kind}, {library}: {time.process_time():.1f} s")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        draw(*sys.argv[1:])
    else:
        for kind in KINDS:
            for library in ("ours", "ArviZ"):
                subprocess.run([sys.executable, *sys.argv, kind, library], check=True)
