# The protocol of worker.py, for R: Rscript worker.R PEER.R PROBLEM.
# PEER.R names its `package` and defines draw(problem, data, seed, chains, draws). That returns
# `sampling` and `warmup` in seconds, and `chains`: for each, a list of (draw, element) matrices.

read_array <- function(path) {
  numbers <- readBin(path, "double", file.size(path) / 8)
  header <- seq_len(1 + numbers[1])
  if (numbers[1] == 1) numbers[-header] else matrix(numbers[-header], numbers[2], byrow = TRUE)
}

write_site <- function(name, chains) {
  rows <- do.call(rbind, lapply(chains, function(chain) as.matrix(unclass(chain[[name]]))))
  shape <- c(length(chains), nrow(rows) / length(chains), ncol(rows))
  writeBin(as.double(c(3, shape, t(rows))), file.path("draws", name))
}

now <- function() as.numeric(Sys.time())

# For samplers that run warm-up and sampling in one call, at the same cost an iteration.
# `run(iterations)` is timed, and `sites` turns its result into matrices.
run_chains <- function(seed, chains, draws, run, sites, warmup = 500) {
  set.seed(seed)
  began <- now()
  results <- lapply(seq_len(chains), function(chain) run(warmup + draws))
  each <- (now() - began) / (warmup + draws)
  kept <- function(x) as.matrix(unclass(x))[-seq_len(warmup), , drop = FALSE]
  chains <- lapply(results, function(result) lapply(sites(result), kept))
  list(chains = chains, sampling = each * draws, warmup = each * warmup)
}

# Three (draw, component) matrices side by side, each draw's components in the order of `mu`.
ordered_by_mean <- function(mu, sd, third) {
  index <- matrix(order(row(mu), mu), ncol = ncol(mu), byrow = TRUE)
  matrix(c(mu[c(index)], sd[c(index)], third[c(index)]), nrow(mu))
}

arguments <- commandArgs(TRUE)
folder <- dirname(arguments[1])
source(arguments[1])
if (!requireNamespace(package, quietly = TRUE)) {
  cat(sprintf('\nreply {"missing": "%s"}\n', package))
  quit()
}
requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  request <- as.integer(strsplit(line, " ")[[1]])
  paths <- list.files(file.path("data", request[1]), full.names = TRUE)
  data <- setNames(lapply(paths, read_array), basename(paths))
  began <- now()
  batch <- draw(arguments[2], data, request[1], request[2], request[3])
  whole <- now() - began
  dir.create("draws", showWarnings = FALSE)
  for (name in names(batch$chains[[1]])) write_site(name, batch$chains)
  template <- '\nreply {"sampling": %g, "warmup": %g, "whole": %g, "divergent": 0}\n'
  cat(sprintf(template, batch$sampling, batch$warmup, whole))
  flush(stdout())
}
