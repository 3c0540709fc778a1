\name{sd_summary}
\alias{sd_summary}
\alias{print.streamdiag_summary}
\title{Diagnose finished draws}
\description{
Names the causes of any trouble, says whether the draws have converged, and gives exact figures for
each parameter. It runs \command{streamdiag summary}, and needs no monitor.
}
\usage{
sd_summary(x, burn_in = "auto", rule = sd_rule(), ..., until = NULL, all = FALSE,
  max_treedepth = NULL)
\method{print}{streamdiag_summary}(x, rows = 40, digits = 3, ...)
}
\arguments{
\item{x}{An \code{mcmc.list} or \code{mcmc}, a draws object of \pkg{posterior}, an array of
  iterations by chains by variables, a \code{CmdStanMCMC}, a \code{brmsfit}, a run, or the paths of
  a sampler's files.}
\item{burn_in}{The draws to drop from each chain. \code{"auto"} drops only a clear transient, and
  takes a run's range from its verdict.}
\item{rule}{From \code{\link{sd_rule}}, with any of \code{rhat}, \code{ess}, \code{within},
  \code{mcse}, \code{quantiles}, \code{only} and \code{ignore}. Without \code{within} or
  \code{mcse}, the \code{quantiles} are given but not judged.}
\item{...}{For files, how to read a table: the command's flags as named arguments, such as
  \code{chain_column = "run"}.}
\item{until}{Where to cut each chain, burn-in included. By default a run ends at its verdict, and
  \code{"all"} takes in the draws past that.}
\item{all}{Whether to add the classical tests and the multivariate ESS.}
\item{max_treedepth}{The sampler's limit, if it is not 10. Fits, runs and Stan's files state their
  own.}
\item{rows}{The most parameters to print. Of more, the worst are shown.}
\item{digits}{Significant digits to print.}
}
\value{
A list. \code{findings} is as for \code{\link{sd_wait}}. \code{judgement} has a \code{sentence} and
a \code{status}, which is \code{"converged"}, \code{"suspect"}, \code{"doubtful"} or
\code{"not_converged"}. Its \code{more_draws} says about how many more draws each chain needs, where
that would mend a miss.

\code{parameters} is a data frame with a row for each, which \code{as.data.frame} also gives. It has
the mean, sd and quantiles with the MCSE of each, R-hat, bulk and tail ESS, the 95\% HPD interval
(\code{hpd_low}, \code{hpd_high}) and \code{pareto_k}. \code{chains} and \code{draws} count what is
kept after \code{burn_in}, and \code{notes} has any remarks.

With \code{all}, \code{mess} is the multivariate ESS and \code{mpsrf} the multivariate PSRF, and
\code{classical} has each parameter's figures by chain and by lag.
}
\examples{
\dontrun{
sd_summary(draws)
sd_summary(Sys.glob("output_*.csv"), rule = sd_rule(ess = 1000))$judgement$status
}
}
