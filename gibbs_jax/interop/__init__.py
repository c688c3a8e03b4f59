"""The way to other tools: ArviZ, NumPyro's `MCMC`, CSV and coda. Each module loads on its own."""
