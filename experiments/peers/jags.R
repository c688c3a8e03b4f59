# JAGS through rjags, on the models in jags/.
package <- "rjags"

# The nodes to monitor, and the workload's sites from their (draw, element) matrices.
forms <- list(
  normal = function(mu, precision) list(mu = mu, sig2 = 1 / precision),
  linear = function(beta, precision) list(beta = beta, sig2 = 1 / precision),
  probit = function(beta) list(beta = beta),
  logit = function(beta) list(beta = beta),
  crossed = function(mu, precision) {
    sd <- 1 / sqrt(precision)
    list(mu = mu, sa = sd[, 1], sb = sd[, 2], se = sd[, 3])
  },
  mixture = function(mu, precision, w) list(ordered = ordered_by_mean(mu, precision^-0.5, w)),
  hmm = function(mu, precision, move) {
    list(ordered = ordered_by_mean(mu, precision^-0.5, move[, c(1, 5, 9)]))
  },
  horseshoe = function(tau, precision, signals) {
    list(tau = tau, sig2 = 1 / precision, signals = signals)
  },
  pumps = function(alpha, beta, theta) list(alpha = alpha, beta = beta, theta = theta)
)

warmed_up <- function(problem, data, seed, chains, warmup = 300) {
  # On the other models the module would replace conjugate updates by slower ones.
  if (problem %in% c("linear", "probit", "logit", "crossed", "horseshoe")) {
    rjags::load.module("glm", quiet = TRUE)
  }
  start <- list()
  if (problem %in% c("mixture", "hmm")) {
    mu <- unname(quantile(data$y, c(0.1, 0.5, 0.9)))
    start <- list(mu = mu, z = max.col(-abs(outer(data$y, mu, "-")), "first"))
  }
  starts <- lapply(seq_len(chains), function(chain) {
    c(start, .RNG.name = "base::Mersenne-Twister", .RNG.seed = 1000 * seed + chain)
  })
  path <- file.path(folder, "jags", paste0(problem, ".bug"))
  model <- rjags::jags.model(path, data, starts, chains, n.adapt = 0, quiet = TRUE)
  began <- now()
  rjags::adapt(model, warmup, end.adaptation = TRUE, progress.bar = "none")
  # A model with nothing to adapt has not moved yet.
  if (model$iter() == 0) update(model, warmup, progress.bar = "none")
  list(model = model, seconds = now() - began, request = c(seed, chains))
}

current <- NULL

draw <- function(problem, data, seed, chains, draws) {
  if (!identical(current$request, c(seed, chains))) {
    current <<- warmed_up(problem, data, seed, chains)
  }
  sites <- forms[[problem]]
  began <- now()
  nodes <- rjags::jags.samples(current$model, names(formals(sites)), draws, progress.bar = "none")
  seconds <- now() - began
  one_chain <- function(chain) {
    rows <- (chain - 1) * draws + seq_len(draws)
    by_draw <- function(x) matrix(x, chains * draws, byrow = TRUE)[rows, , drop = FALSE]
    do.call(sites, lapply(nodes, by_draw))
  }
  list(chains = lapply(seq_len(chains), one_chain), sampling = seconds, warmup = current$seconds)
}
