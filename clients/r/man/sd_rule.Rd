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
        give_up = NULL, within = NULL, quantiles = NULL, count_warmup = NULL)
}
\arguments{
\item{rhat}{The largest rank-normalised R-hat.}
\item{ess}{The least bulk and tail effective sample size.}
\item{within}{The largest half-width of the 95\% Monte Carlo interval of a mean, in the parameter's
  own units.}
\item{quantiles}{Probabilities, such as \code{c(0.025, 0.975)}, whose quantiles are held to
  \code{within} and \code{mcse} too.}
\item{min_draws, max_draws}{The least and the most draws of a chain, after warm-up.}
\item{count_warmup}{Whether the end of warm-up counts towards \code{min_draws}, so that an easy model
  can stop sooner. It does unless you give \code{min_draws}.}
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
\details{
\code{ess}, \code{within} and \code{mcse} take one number for all the parameters, or a vector or list
whose names are patterns. The first pattern that matches a parameter holds, and a number with no name
is for all the rest.
}
\value{A rule, for \code{\link{sd_start}} or \code{\link{sd_jags}}.}
\examples{
sd_rule(ess = 1000, ignore = "y_rep", max_time = "12h")
sd_rule(ess = c(tau = 4000, 400))
sd_rule(within = c(beta = 0.01), quantiles = c(0.025, 0.975))
}
