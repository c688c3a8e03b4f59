"""Ready updates. They know arrays, not NumPyro models."""
