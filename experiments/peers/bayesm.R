# bayesm's compiled samplers, with the workloads' priors.
package <- "bayesm"

mixture_sites <- function(result) {
  # Each component is its mean and the inverse of its standard deviation.
  parts <- matrix(unlist(result$nmix$compdraw, use.names = FALSE), ncol = 6, byrow = TRUE)
  mu <- parts[, c(1, 3, 5)]
  list(ordered = ordered_by_mean(mu, 1 / parts[, c(2, 4, 6)], result$nmix$probdraw))
}

draw <- function(problem, data, seed, chains, draws) {
  y <- data$y
  X <- if (is.null(data$X)) matrix(1, length(y)) else data$X
  prior <- list(betabar = rep(0, ncol(X)), A = diag(if (problem == "normal") 1 else 0.01, ncol(X)))
  mcmc <- function(iterations, ...) list(R = iterations, nprint = 0, ...)
  run <- switch(problem,
    probit = function(n) bayesm::rbprobitGibbs(list(y = y, X = X), prior, mcmc(n)),
    logit = function(n) {
      # A choice between two alternatives, of which the first has utility zero.
      choices <- list(p = 2, y = y + 1, X = X %x% c(0, 1))
      bayesm::rmnlIndepMetrop(choices, prior, mcmc(n, nu = 30))
    },
    # A variance is InverseGamma(nu / 2, V / 2), with V = nu * ssq in a regression.
    mixture = function(n) {
      prior <- list(ncomp = 3, Mubar = matrix(0), A = matrix(0.01), nu = 4, V = matrix(4))
      bayesm::rnmixGibbs(list(y = matrix(y)), c(prior, list(a = rep(1, 3))), mcmc(n))
    },
    function(n) bayesm::runiregGibbs(list(y = y, X = X), c(prior, nu = 2, ssq = 1), mcmc(n))
  )
  sites <- switch(problem,
    normal = function(x) list(mu = x$betadraw, sig2 = x$sigmasqdraw),
    linear = function(x) list(beta = x$betadraw, sig2 = x$sigmasqdraw),
    mixture = mixture_sites,
    function(x) list(beta = x$betadraw)
  )
  run_chains(seed, chains, draws, run, sites)
}
