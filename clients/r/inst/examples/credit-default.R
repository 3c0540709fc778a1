# Who defaults on a credit card? Two Bayesian logistic regressions, each sampled by JAGS until it
# has converged, compared by DIC and tried on rows that they have not seen.
#
#   Rscript credit-default.R DATA.csv
#
# The data are "Default of Credit Card Clients" (I-Cheng Yeh, UCI Machine Learning Repository,
# https://doi.org/10.24432/C55S3H, CC BY 4.0), saved as a CSV file with one header line.

library(streamdiag)
suppressMessages(library(rjags))
load.module("glm", quiet = TRUE) # updates the coefficients together, as the bills are collinear

ROWS <- 1500 # two thirds are fitted, and the rest held out
CHAINS <- 3
BILLS <- paste0("BILL_AMT", 1:6)
SCALED <- c("LIMIT_BAL", "AGE", BILLS, paste0("PAY_AMT", 1:6))
PERSONAL <- c("SEX", "EDUCATION", "MARRIAGE")
FULL <- c(SCALED, PERSONAL, paste0("PAY_", c(0, 2:6)))

MODEL <- "model {
  for (i in 1:length(y)) {
    y[i] ~ dbern(p[i])
    logit(p[i]) <- inprod(x[i, ], beta)
  }
  for (j in 1:columns) { beta[j] ~ dnorm(0, 1 / 25) }
}"

read_clients <- function(path) {
  if (length(path) != 1 || !file.exists(path)) {
    stop("Give the path of the credit default data, as a CSV file.", call. = FALSE)
  }
  clients <- read.csv(path, nrows = ROWS)
  names(clients) <- sub("^DEFAULT.*", "DEFAULT", toupper(names(clients)))
  if (length(absent <- setdiff(c(FULL, "DEFAULT"), names(clients)))) {
    stop(path, " has no column ", absent[1], ". Give the UCI credit default data.", call. = FALSE)
  }
  clients[SCALED] <- scale(clients[SCALED])
  clients
}

design <- function(clients, predictors) cbind(1, as.matrix(clients[predictors]))

fit <- function(name, clients, predictors) {
  x <- design(clients, predictors)
  starts <- lapply(seq_len(CHAINS), function(chain) {
    list(beta = rnorm(ncol(x), sd = 0.3), .RNG.name = "base::Mersenne-Twister", .RNG.seed = chain)
  })
  data <- list(x = x, y = clients$DEFAULT, columns = ncol(x))
  model <- jags.model(textConnection(MODEL), data, starts, CHAINS, n.adapt = 100, quiet = TRUE)
  draws <- sd_jags(model, "beta", name = paste0("credit-", name))
  list(draws = draws, dic = dic.samples(model, 500, progress.bar = "none"))
}

confusion <- function(draws, clients, predictors) {
  chance <- rowMeans(plogis(design(clients, predictors) %*% t(as.matrix(draws))))
  outcome <- function(defaults) factor(defaults, c(FALSE, TRUE), c("paid", "default"))
  table(actual = outcome(clients$DEFAULT == 1), predicted = outcome(chance > 0.5))
}

set.seed(1)
clients <- read_clients(commandArgs(trailingOnly = TRUE))
fitted <- seq_len(nrow(clients) * 2 / 3)
models <- list(full = FULL, reduced = setdiff(FULL, c(PERSONAL, BILLS)))
dic <- numeric()
for (name in names(models)) {
  result <- fit(name, clients[fitted, ], models[[name]])
  dic[name] <- sum(result$dic$deviance) + sum(result$dic$penalty)
  cat(sprintf("\nThe %s model, with %d predictors\n", name, length(models[[name]])))
  print(attr(result$draws, "verdict"))
  cat(sprintf("DIC %.1f, of which the penalty is %.1f\n", dic[name], sum(result$dic$penalty)))
  print(confusion(result$draws, clients[-fitted, ], models[[name]]))
}
cat(sprintf("\nDIC prefers the %s model, by %.1f.\n", names(which.min(dic)), diff(range(dic))))
