import pytest


@pytest.fixture
def as_accelerator(monkeypatch):
    """Lay chains out, and write their loops, as for a GPU, but run them on the CPU."""
    for module in ("driver.compiler", "engine.chains"):
        monkeypatch.setattr(f"gibbs_jax.{module}.platform_of", lambda _: "gpu")
    monkeypatch.setattr("gibbs_jax.driver.layout._ACCELERATOR_BYTES", (2**20, 2**20))
