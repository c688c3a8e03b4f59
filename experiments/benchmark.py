"""gibbs_jax against its peers on the workloads, each pinned to one core in float64.

Run `python experiments/benchmark.py`, on Linux with nothing else running. Results are added to
`results.jsonl` in the output folder, and a later run measures only what that lacks:

    benchmark.py --peers best                   the strongest peers, on three seeds
    benchmark.py --seeds 0                      then every other peer, once
    benchmark.py --peers none --redo            our rows again
    benchmark.py --peers nuts --scale 10 --seeds 0 --no-start
    benchmark.py --peers best --workloads volatility nested
    benchmark.py --peers none --no-start --spellings    also `nested-2` and the like

Use another output folder for another version of JAX. NumPyro needs the `benchmark` extra to
enumerate discrete sites. JAGS and the R packages are reached through `Rscript`. nutpie runs in
the Python that `--nutpie-python` or NUTPIE_PYTHON names, which needs pymc, nutpie and numba.
"""

import argparse
import os
import sys

from field_spellings import SPELLINGS
from field_workloads import FIELD
from harness import comparison, report
from harness.comparison import Entry
from harness.session import Record, Session, add_options, positive
from peers import ENTRANTS, OURS
from workloads import WORKLOADS

PEERS = [name for name in ENTRANTS if name not in (OURS, "numpyro-dense")]
# What `--peers best` runs; elsewhere, tuned NumPyro. The table picks among all that have been run.
BEST = {"normal": ["jags"], "crossed": ["nutpie"], "pumps": ["nutpie"]}
BEST |= {"genome": ["bglr"], "clusters": ["nimble"]}
# Peers other than NumPyro are run from the start only if they are expected to answer this soon.
QUICK_SECONDS = 3

START_LEGEND = """\
Seconds from the start of the process to four chains with ESS 1,000 and R-hat under 1.01, with empty
compilation caches. "About" is extrapolated from the measured set-up, warm-up and rate; "over" was
stopped without an answer. NumPyro is `MCMC(NUTS(model))` with 1,000 warm-up iterations on the model
as written, or its tuned form where that cannot run. Memory is the peak of the whole process."""


def chosen_peers(choices: list[str], workload: str) -> list[str]:
    nuts = ["numpyro-tuned" if ENTRANTS["numpyro-tuned"].form(workload) else "numpyro"]
    groups = {"all": PEERS, "best": BEST.get(workload, nuts), "nuts": nuts, "none": []}
    return list(dict.fromkeys(name for choice in choices for name in groups.get(choice, [choice])))


def measure(session: Session, options: argparse.Namespace, workload: str) -> None:
    def found() -> dict[str, Entry]:
        return comparison.entries(session.records(problem=workload, scale=options.scale))

    names = [OURS] * (not options.skip_ours) + chosen_peers(options.peers, workload)
    for name in names:
        session.measure_rate(name, workload, options.scale)
    if options.no_start:
        return
    for name in dict.fromkeys(names + ["numpyro"] * ("best" in options.peers)):
        entry = found().get(name)
        expected = entry.start["seconds"] if entry and entry.start else None
        if name in (OURS, "numpyro"):
            worth_running = expected is None or expected < options.limit or name == OURS
        else:
            worth_running = "numpyro" not in name and (expected or QUICK_SECONDS) < QUICK_SECONDS
        if worth_running:
            session.measure_start(name, workload, options.scale)
    written = found().get("numpyro")
    if written and not written.start and ENTRANTS["numpyro-tuned"].form(workload):
        session.measure_start("numpyro-tuned", workload, options.scale)


def starts(results: report.Results) -> str:
    rows = []
    for workload, found in results.items():
        start = {name: entry.start for name, entry in found.items() if entry.start}
        ours, numpyro = start.pop(OURS, None), start.get("numpyro") or start.get("numpyro-tuned")
        share = "-"
        if ours and numpyro and ours["how"] != "more than":
            bound = "under " * (numpyro["how"] == "more than")
            share = bound + report.number(ours["seconds"] / numpyro["seconds"])
        answered = {name: s["seconds"] for name, s in start.items() if s["how"] != "more than"}
        first = min(answered, key=answered.__getitem__, default=None)
        rows.append(
            [
                workload,
                report.seconds(ours),
                report.seconds(numpyro) + " (tuned)" * bool(numpyro and "numpyro" not in start),
                share,
                f"{first}: {report.seconds(start[first])}" if first else "-",
                *(report.number((s or {}).get("megabytes")) for s in (ours, numpyro)),
            ]
        )
    header = ["Workload", "Ours", "NumPyro", "Ours / NumPyro", "Quickest peer"]
    return report.table([*header, "Our MB", "NumPyro's MB"], rows)


def spellings(records: list[Record]) -> list[str]:
    """Our rate on each second spelling beside that on the first, whose means it must have."""
    rows, ours = [], [record for record in records if record["name"] == OURS]
    for name in FIELD:
        first = [r for r in ours if r["problem"] == name]
        second = [r | {"name": "second"} for r in ours if r["problem"] == f"{name}-2"]
        if first and second:
            a, b = comparison.entries(first + second).values()
            lead = comparison.ratio(a, b)
            figures = *(x.mean() if x.runs else None for x in (a, b)), lead, b.distance
            rows.append([name, *map(report.number, figures), ", ".join(b.remarks)])
    header = ["Workload", "First ESS/s", "Second ESS/s", "First / second", "Distance", "Remarks"]
    return ["## Second spellings", report.table(header, rows)] if rows else []


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, groups = parser.add_argument, ["all", "best", "nuts", "none", "numpyro-dense"]
    add("--workloads", nargs="+", default=[*WORKLOADS, *FIELD], choices=[*WORKLOADS, *FIELD])
    add("--peers", nargs="+", default=["all"], choices=groups + PEERS)
    add("--scale", type=positive, default=1.0, help="multiplies the size of the data")
    add("--spellings", action="store_true", help="also run ours on the second spellings")
    add("--no-start", action="store_true", help="only extrapolate the times to an answer")
    add("--nutpie-python", default=os.environ.get("NUTPIE_PYTHON", sys.executable))
    add_options(parser, "output/benchmark", seeds=[0, 1, 2])
    options = parser.parse_args(arguments)

    session = Session(options, options.nutpie_python)
    for workload in [] if options.report_only else options.workloads:
        measure(session, options, workload)
        if options.spellings and f"{workload}-2" in SPELLINGS:
            session.measure_rate(OURS, f"{workload}-2", options.scale)

    records = session.records(scale=options.scale)
    by_workload = {name: [r for r in records if r["problem"] == name] for name in WORKLOADS | FIELD}
    results = {name: comparison.entries(own) for name, own in by_workload.items() if own}
    sections = [
        f"## Warm rates at scale {options.scale:g}",
        report.rates(results, "Workload"),
        "## Time to an answer",
        starts(results),
        START_LEGEND,
        "## Every sampler",
        report.details(results, "Workload"),
        "Every form has the workload's own priors. Distances are from our means on the same data.",
        *spellings(records),
    ]
    report.publish(results, sections, records, options.output / f"scale-{options.scale:g}")


if __name__ == "__main__":
    main()
