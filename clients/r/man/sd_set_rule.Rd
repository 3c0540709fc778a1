\name{sd_set_rule}
\alias{sd_set_rule}
\title{Change a live run's rule or budget}
\description{
The new rule holds from the draws that all the chains have by then, and a message says what changed.
A driver keeps its R session busy, so call this from another, or use \command{streamdiag set}.
}
\usage{
sd_set_rule(run, ...)
}
\arguments{
\item{run}{From \code{\link{sd_start}} or \code{\link{sd_open}}.}
\item{...}{Settings of \code{\link{sd_rule}}, by name. The others stay as they are, patterns are added
  to the run's, and \code{NULL} puts a setting back to its default. Or one rule from \code{sd_rule},
  which replaces the run's.}
}
\details{
All the drivers follow a budget that is lowered or raised. Stan must be given a length at its start,
so it cannot pass the \code{iter_sampling} of \code{\link{sd_cmdstanr}}. Without one, it has room for
a million draws of each chain, or ten times \code{max_draws} if that is more. RStan has room for a
million, or \code{max_draws}. A \code{max_draws} past that length is refused. To get more draws after a verdict, see \link{continue_from}.
}
\value{\code{run}, invisibly.}
\examples{
\dontrun{
sd_set_rule(sd_open("jags"), ess = c(tau = 4000), max_time = "2d", max_draws = NULL)
}
}
