\name{sd_rule}
\alias{sd_rule}
\title{The stop rule}
\description{
When a run is good enough to stop. A setting left as \code{NULL} takes the monitor's default, which
\command{streamdiag pipe --help} shows. The monitor checks the settings when the run starts.
}
\usage{
sd_rule(rhat = NULL, ess = NULL, min_draws = NULL, auto_stop = NULL,
        psrf = NULL, geweke = NULL, mcse = NULL, only = NULL, ignore = NULL,
        max_draws = NULL, max_time = NULL, max_divergences = NULL,
        give_up = NULL)
}
\arguments{
\item{rhat}{The largest rank-normalised R-hat.}
\item{ess}{The least bulk and tail effective sample size.}
\item{min_draws, max_draws}{The least and the most draws of a chain, after warm-up.}
\item{auto_stop}{\code{FALSE} reports convergence as an event, and lets the samplers go on.}
\item{psrf, geweke, mcse}{Extra conditions: the largest Gelman-Rubin factor, the largest absolute
  Geweke score, and the largest Monte Carlo error of a mean as a share of the sd.}
\item{only, ignore}{Glob patterns for the parameters to judge, or to leave out. \code{"beta"} also
  matches \code{beta[1]}. An \code{ignore} that matches nothing gives a warning.}
\item{max_time}{The longest run: seconds, a \code{difftime}, or a string such as \code{"12h"}.}
\item{max_divergences}{The most divergences, counted in the column \code{divergent__}.}
\item{give_up}{With \code{max_draws} or \code{max_time}, a run that they cannot mend ends early as
  \code{failed}. \code{FALSE} only announces the findings, and samples on.}
}
\value{A rule, for \code{\link{sd_start}} or \code{\link{sd_jags}}.}
\examples{
sd_rule(ess = 1000, ignore = "y_rep", max_time = "12h")
}
