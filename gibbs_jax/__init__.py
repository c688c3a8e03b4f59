"""Gibbs sampling in JAX, by hand or derived from a NumPyro model."""
