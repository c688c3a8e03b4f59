"""gibbs_jax: one call of `gj.sample` on the unchanged model, with its defaults."""

from harness import problems

import gibbs_jax as gj
from peers.worker import Batch, Job


class Sampler:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.loaded: dict[int, problems.Problem] = {}

    def draw(self, seed: int, chains: int, draws: int) -> Batch:
        if seed not in self.loaded:
            self.loaded = {seed: problems.load(self.job.problem, self.job.scale, seed)}
        model, data, monitored = self.loaded[seed]
        fit = gj.sample(
            seed, model, data, keep=monitored, num_samples=draws, num_chains=chains, progress=False
        )
        return Batch(fit.draws, fit.seconds.sampling, fit.seconds.warmup)
