# MCMCpack's compiled samplers, with the workloads' priors.
package <- "MCMCpack"

draw <- function(problem, data, seed, chains, draws) {
  y <- data$y
  X <- if (problem == "normal") matrix(1, length(y)) else data$X
  fit <- function(sampler, iterations, ...) {
    sampler(y ~ X - 1, burnin = 0, mcmc = iterations, seed = sample.int(1e9, 1), b0 = 0, ...)
  }
  run <- switch(problem,
    # The variance is InverseGamma(c0 / 2, d0 / 2).
    normal = function(n) fit(MCMCpack::MCMCregress, n, B0 = 1, c0 = 2, d0 = 2),
    linear = function(n) fit(MCMCpack::MCMCregress, n, B0 = 0.01, c0 = 2, d0 = 2),
    probit = function(n) fit(MCMCpack::MCMCprobit, n, B0 = 0.01),
    # The scale that suits a random walk on a normal target.
    logit = function(n) fit(MCMCpack::MCMClogit, n, B0 = 0.01, tune = 2.38 / sqrt(ncol(X)))
  )
  sites <- switch(problem,
    normal = function(x) list(mu = x[, 1], sig2 = x[, 2]),
    linear = function(x) list(beta = x[, -ncol(x)], sig2 = x[, ncol(x)]),
    function(x) list(beta = x)
  )
  run_chains(seed, chains, draws, run, sites)
}
