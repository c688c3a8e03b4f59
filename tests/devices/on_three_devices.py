"""Checks that need several CPU devices, which a process can get only before JAX starts."""

import warnings

import jax
import numpy as np
import pytest
from devices.samplers import Y, assert_same, breaking, by_hand, model

import gibbs_jax as gj
from gibbs_jax.driver import compiler
from gibbs_jax.driver.runner import Runner

SHORT = {"num_samples": 40, "num_warmup": 10, "thinning": 2, "progress": False}


def spread_over(runs):
    """Note the devices that hold the first group's states in each run."""
    sample = Runner.sample

    def noting(self, *arguments, **options):
        runs.append(self.position.groups[0].key.sharding.device_set)
        return sample(self, *arguments, **options)

    Runner.sample = noting


def main():
    devices, runs, sampler = jax.devices(), [], by_hand()
    assert len(devices) == 3
    spread_over(runs)
    threads = gj.sample(0, sampler, num_chains=7, **SHORT)
    sharded = gj.sample(0, sampler, num_chains=7, devices=devices, **SHORT)
    assert_same(sharded.draws, threads.draws)
    assert_same(sharded.last_state, threads.last_state)
    np.testing.assert_array_equal(sharded.chain_keys, threads.chain_keys)
    last = gj.sample(0, sampler, num_chains=7, devices=devices[2], **SHORT)
    assert_same(last.draws, threads.draws)
    assert runs == [{devices[0]}, set(devices), {devices[2]}]

    with jax.enable_x64(True):
        options = {"num_warmup": 10, "thinning": 2, "keep": sampler.values, "devices": devices}
        draws, _ = gj.run(0, sampler.sweep, sampler.init, 40, num_chains=7, **options)
        assert draws["mu"].sharding.device_set == set(devices)
        assert_same(draws, threads.draws)
        broken = breaking(4, 17)
    with pytest.raises(FloatingPointError, match="iteration 17 of chain 4"):
        gj.sample(0, broken, num_chains=5, devices=devices, **SHORT)

    # Vectorised on each device, as on a host with three GPUs.
    plain = gj.sample(0, model, {"y": Y}, num_chains=8, **SHORT)
    compiler.platform_of = lambda _: "gpu"
    jax.config.update("jax_transfer_guard_host_to_device", "disallow")
    fit = gj.sample(0, model, {"y": Y}, num_chains=8, devices=devices, **SHORT)
    assert_same(fit.draws, plain.draws)
    assert runs[-1] == set(devices)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gj.ConvergenceWarning)
    main()
