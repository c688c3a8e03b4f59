"""gibbs_jax against the better of NumPyro's NUTS with diagonal and with dense mass, case by case.

Run `python experiments/benchmark_cases.py FOLDER`. Each case is a subfolder with `model.py`
(`model(**data)`), `data.json` (null is NaN) and `reference.json`, whose `parameters` give the
`mean` and `mcse` of elements named like `beta[0,1]`. The ESS is the least over those elements.
NumPyro enumerates discrete sites, for which it needs the `benchmark` extra. Method and results file
are those of `benchmark.py`, except that compiled programs are kept in the output folder.
"""

import argparse
from pathlib import Path

from harness import comparison, problems, report
from harness.session import Session, add_options
from peers import OURS

PEERS = ["numpyro", "numpyro-dense"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", help="names of subfolders; by default, all")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=[*PEERS, "none"])
    add_options(parser, "output/benchmark_cases", seeds=[0])
    options = parser.parse_args(arguments)

    models = sorted(options.folder.resolve().glob("*/model.py"))
    cases = {model.parent.name: str(model.parent) for model in models}
    if not cases:
        parser.error(f"{options.folder} has no subfolder with a model.py")
    if unknown := set(options.cases or []) - set(cases):
        parser.error(f"{options.folder} has no case {min(unknown)}; it has {', '.join(cases)}")

    session = Session(options)
    names = [OURS] * (not options.skip_ours) + [name for name in options.peers if name != "none"]
    for case in [] if options.report_only else options.cases or cases:
        for name in names:
            session.measure_rate(name, cases[case], 1.0)

    results = {}
    for case, folder in cases.items():
        if records := session.records(problem=case):
            parameters = problems.reference(folder).values()
            reference = {field: [p[field] for p in parameters] for field in ("mean", "mcse")}
            results[case] = comparison.entries(records, reference)
    sections = [
        "## Warm rates",
        report.rates(results, "Case"),
        "## Every sampler",
        report.details(results, "Case"),
        "Distances are from the reference's means.",
    ]
    report.publish(results, sections, session.records(), options.output / "cases")


if __name__ == "__main__":
    main()
