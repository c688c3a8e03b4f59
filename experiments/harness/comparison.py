"""From records to ratios: which peer is best, and whether the posteriors agree."""

from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from peers import OURS

from harness.session import Record

# Chance alone passes this many Monte Carlo errors in about one comparison in 150,000.
AGREEMENT = 4.5


class Entry(NamedTuple):
    """One sampler on one problem, over its seeds."""

    name: str
    runs: list[Record]
    absent: list[str]
    start: Record | None
    distance: float | None

    @property
    def counted(self) -> list[Record]:
        """A peer's unconverged runs have no ESS worth comparing. Ours count against us."""
        return [run for run in self.runs if run["converged"] or self.name == OURS]

    def mean(self, field: str = "rate") -> float:
        return geometric_mean(max(run[field], 1e-9) for run in self.counted or self.runs)

    @property
    def remarks(self) -> list[str]:
        remarks = list(self.absent)
        if unconverged := sum(not run["converged"] for run in self.runs):
            remarks.append(f"not converged in {unconverged} of {len(self.runs)}")
        if self.distance is not None and not self.distance < AGREEMENT:
            remarks.append("MEANS DIFFER")
        if (divergent := max((run["divergent"] for run in self.runs), default=0)) >= 0.005:
            remarks.append(f"up to {divergent:.0%} divergent")
        if any(run.get("cpu_share", 1) < 0.85 for run in (*self.runs, self.start or {})):
            remarks.append("shared its core")
        return remarks


def distance(run: Record, other: Record) -> float:
    """The largest difference between two sets of means, in Monte Carlo errors."""
    difference = np.abs(np.subtract(run["mean"], other["mean"]))
    return float(np.max(difference / np.hypot(run["mcse"], other["mcse"])))


def entries(records: list[Record], reference: Record | None = None) -> dict[str, Entry]:
    """One problem's records by sampler. Means are held to `reference`, or else to ours."""
    timed = [record for record in records if "rate" in record]
    ours = {run["seed"]: run for run in timed if run["name"] == OURS and run["converged"]}
    found = {}
    for name in dict.fromkeys(record["name"] for record in records):
        own = [record for record in records if record["name"] == name]
        runs = [run for run in timed if run["name"] == name]
        pairs = [(run, reference or ours.get(run["seed"])) for run in runs if run["converged"]]
        distances = [distance(run, other) for run, other in pairs if other and other is not run]
        absent = list(dict.fromkeys(record["absent"] for record in own if "absent" in record))
        found[name] = Entry(name, runs, absent, _start(own), max(distances, default=None))
    return found


def _start(records: list[Record]) -> Record | None:
    """A run from the start if it reached its answer, else whatever says most."""
    cold = [record for record in records if "how" in record]
    answered = [record for record in cold if record["how"] != "more than"]
    estimates = [record["start"] for record in records if "start" in record]
    if answered:
        return answered[0]
    return max(cold + estimates[:1], key=lambda start: start["seconds"], default=None)


def ratio(ours: Entry, peer: Entry) -> float | None:
    """Our rate over the peer's, on the seeds that both have, since a seed also sets the data."""
    rates = {run["seed"]: run["rate"] for run in ours.counted}
    ratios = [rates[run["seed"]] / run["rate"] for run in peer.counted if run["seed"] in rates]
    return geometric_mean(max(value, 1e-9) for value in ratios) if ratios else None


def best_peer(found: dict[str, Entry]) -> tuple[Entry | None, float | None]:
    """The converged peer that we lead by least, and by how much."""
    peers = [entry for name, entry in found.items() if name != OURS and entry.counted]
    if OURS in found:
        ratios = [(peer, value) for peer in peers if (value := ratio(found[OURS], peer))]
        if ratios:
            return min(ratios, key=lambda pair: pair[1])
    return max(peers, key=Entry.mean, default=None), None
