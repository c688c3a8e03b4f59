"""From a NumPyro model and its data to sites and terms of the log density."""
