import os
from contextlib import contextmanager

import pytest

from gibbs_jax.driver import runner
from gibbs_jax.driver.phase import PhaseRun


@pytest.fixture(autouse=True, scope="module")
def no_waiting_for_the_disk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def stopped_after(monkeypatch):
    """Rounds of one sweep, and an error once the first chain alone has made one sweep too many."""
    advance = PhaseRun.advance

    @contextmanager
    def stopping(iteration, error=KeyboardInterrupt):
        def stop(self, low, high, group):
            if high > iteration and group.first > 0:
                raise error
            return advance(self, low, high, group)

        with monkeypatch.context() as patch:
            patch.setattr(PhaseRun, "advance", stop)
            patch.setattr(runner, "_ROUND_SECONDS", 0)
            patch.setattr(runner, "_SECONDS_PER_GROUP", 0)
            yield

    return stopping
