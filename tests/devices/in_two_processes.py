"""One of two processes of `jax.distributed` on loopback: `in_two_processes.py RANK PORT FOLDER`."""

import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from devices.samplers import Y, assert_same, breaking, by_hand
from jax.experimental.multihost_utils import process_allgather
from jaxlib import _jax

import gibbs_jax as gj
from gibbs_jax.driver import checkpoints
from gibbs_jax.driver.phase import PhaseRun
from gibbs_jax.driver.processes import OtherProcessError, in_step

SHORT = {"num_samples": 600, "num_warmup": 10, "thinning": 2, "num_chains": 5, "progress": False}


def connect(rank, port):
    # Left alone, Gloo would listen on the address of the machine's name, and JAX on every address.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def before_each_round(action):
    """Run `action(low)` whenever a group of this process sets out. Returns the undoing."""
    advance = PhaseRun.advance

    def preceded(self, low, high, group):
        action(low)
        return advance(self, low, high, group)

    PhaseRun.advance = preceded
    return partial(setattr, PhaseRun, "advance", advance)


def main(rank, folder):
    sampler, everywhere = by_hand(), jax.devices()
    assert len(everywhere) == 4
    shared = partial(gj.sample, devices=everywhere, **SHORT)
    alone = gj.sample(0, sampler, **SHORT)

    # The clocks disagree about the length of a round, and the chains do not divide evenly.
    undo = before_each_round(lambda _: time.sleep(0.01 * rank))
    fit = shared(0, sampler)
    undo()
    assert_same(fit.draws, alone.draws)
    assert_same(fit.last_state, alone.last_state)
    np.testing.assert_array_equal(fit.chain_keys, alone.chain_keys)

    with pytest.raises(ValueError, match="differ in key"):
        shared(rank, sampler)
    with pytest.raises(ValueError, match="different models or data"):
        shared(0, by_hand(Y + rank))
    with pytest.raises(ValueError, match="differ in sampling sweeps"):
        shared(0, sampler, num_samples=5 + rank)
    with pytest.raises(ValueError, match="at least as many chains"):
        shared(0, sampler, num_chains=1)
    with pytest.raises(ValueError, match="belong to another process"):
        shared(0, sampler, devices=jax.local_devices(1 - rank))

    # An error on one process, in a sweep or before there is one, is an error on both.
    with jax.enable_x64(True):
        broken = breaking(4, 17)
    kind = FloatingPointError if rank else OtherProcessError
    with pytest.raises(kind, match="iteration 17 of chain 4"):
        shared(0, broken)
    with pytest.raises(OtherProcessError if rank else ValueError, match="nowhere"):
        shared(0, sampler, keep="mu" if rank else "nowhere")

    # One process writes the checkpoint, and both go on from it.
    path, writes = folder / "run.npz", []
    write = checkpoints.write_fit
    checkpoints.write_fit = lambda *arguments: writes.append(write(*arguments))
    shared(0, sampler, num_samples=100, checkpoint=path, checkpoint_seconds=1e-9 if rank else 0.02)
    assert bool(writes) == (rank == 0)
    starts = []
    undo = before_each_round(starts.append)
    resumed = shared(0, sampler, checkpoint=path)
    undo()
    assert min(starts) == 210
    assert_same(resumed.draws, alone.draws)
    summary = shared(0, sampler, running="mu").running["mu"]
    np.testing.assert_allclose(summary["mean"], alone.draws["mu"].mean(), rtol=1e-9)

    presses = [signal.SIGINT] * rank
    undo = before_each_round(
        lambda low: low > 20 and presses and signal.raise_signal(presses.pop())
    )
    with pytest.warns(UserWarning, match="Interrupted"):
        cut = shared(0, sampler, num_samples=2_000_000)
    undo()
    with in_step(everywhere) as team:
        assert team.leads == (rank == 0)
        assert team.decide(cut.num_samples) == cut.num_samples < 2_000_000
    count = min(cut.num_samples, 600)
    assert_same(*({"mu": each.draws["mu"][:, :count]} for each in (cut, alone)))

    with jax.enable_x64(True):
        options = {"num_warmup": 10, "thinning": 2, "keep": sampler.values, "devices": everywhere}
        draws, _ = gj.run(0, sampler.sweep, sampler.init, 600, num_chains=5, **options)
        assert_same(process_allgather(draws, tiled=True), alone.draws)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gj.ConvergenceWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without.
    connect(int(sys.argv[1]), int(sys.argv[2]))
    main(int(sys.argv[1]), Path(sys.argv[3]))
