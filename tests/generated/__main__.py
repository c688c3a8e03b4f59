"""Judge default settings on generated models. From tests/: python -m generated 0:1000 --out FILE"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from generated.cases import KINDS, SEEDS_PER_FORM, generate
from generated.verdict import judge, random_rules
from scipy import stats

import gibbs_jax as gj

MOST_WARNED = 0.05


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help=f"SEED or START:STOP[:STEP]; {SEEDS_PER_FORM} share a form")
    parser.add_argument("--kind", choices=KINDS, help="make every model of this kind")
    parser.add_argument("--twist", help="give every model this twist of its kind")
    parser.add_argument(
        "--subsets", action="store_true", help="random rules, on models of one mode"
    )
    parser.add_argument("--out", type=Path, help="append results here, and skip those it holds")
    parser.add_argument("--cache", type=Path, help="a folder for compiled programs")
    options = parser.parse_args(arguments)
    ends = [int(part) for part in options.seeds.split(":")]
    seeds = range(*ends) if len(ends) > 1 else ends
    lines = options.out.read_text().splitlines() if options.out and options.out.exists() else []
    done = {(row["seed"], row["model"]): row for row in map(json.loads, lines)}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        gj.use_compilation_cache(options.cache or scratch)
        for count, seed in enumerate(seeds, 1):
            case = generate(seed, options.kind, options.twist)
            if options.subsets and not case.unimodal:
                continue
            case.description += " (a subset of the rules)" * options.subsets
            rows.append(done.get((seed, case.description)) or _run(seed, case, options))
            if count % 40 == 0:
                jax.clear_caches()  # A process can map only so many programs.
    return _summarise(rows, 1 if options.subsets else MOST_WARNED)


def _run(seed, case, options):
    began = time.process_time()
    verdict = judge(case, seed, random_rules(case, seed) if options.subsets else None)
    seconds = round(time.process_time() - began, 1)
    row = {"seed": seed, "model": case.description, "cpu": seconds, **verdict._asdict()}
    detail = " ".join(verdict.detail.split())[:240]
    print(seed, verdict.outcome, f"{seconds}s", f"[{case.description}]", detail, flush=True)
    if options.out:
        with options.out.open("a") as file:
            print(json.dumps(row), file=file)
    return row


def _summarise(rows, most_warned):
    """Prints the counts, and returns the exit status."""
    for kind in KINDS:
        if counts := Counter(row["outcome"] for row in rows if row["model"].split()[0] == kind):
            print(f"{kind:20}", dict(counts))
    counts = Counter(row["outcome"] for row in rows)
    print(f"{'all':20}", dict(counts), f"in {sum(row['cpu'] for row in rows):.0f} s of CPU")
    least = 1.0
    if ranks := [row["ranks"] for row in rows if row["ranks"]]:
        least = min(stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks))
        print(f"Ranks of the truth in {len(ranks)} large models: least p-value {least:.2g}")
    failed = counts.keys() - {"right", "warned"} or counts["warned"] > most_warned * len(rows)
    return int(bool(failed) or least < 1e-3)


if __name__ == "__main__":
    sys.exit(main())
