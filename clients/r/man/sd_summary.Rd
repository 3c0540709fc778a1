\name{sd_summary}
\alias{sd_summary}
\alias{print.streamdiag_summary}
\title{Diagnose finished draws}
\description{
Names the causes of any trouble, says whether the draws have converged, and gives exact figures for
each parameter. It runs \command{streamdiag summary}, and needs no monitor.
}
\usage{
sd_summary(x, burn_in = "auto", rule = sd_rule(), ...)
\method{print}{streamdiag_summary}(x, rows = 40, digits = 3, ...)
}
\arguments{
\item{x}{An \code{mcmc.list} or \code{mcmc}, a draws object of \pkg{posterior}, an array of
  iterations by chains by variables, a \code{CmdStanMCMC}, a \code{brmsfit}, a run, or the paths of
  a sampler's files. A fit's tree depths are checked only if their limit is 10; its files serve for
  any limit.}
\item{burn_in}{The draws to drop from each chain. \code{"auto"} drops only a clear transient, and
  takes a run's range from its verdict.}
\item{rule}{From \code{\link{sd_rule}}, with any of \code{rhat}, \code{ess}, \code{only} and
  \code{ignore}.}
\item{...}{For files, how to read a table: the command's flags as named arguments, such as
  \code{chain_column = "run"}.}
\item{rows}{The most parameters to print. Of more, those with the highest R-hat are shown.}
\item{digits}{Significant digits to print.}
}
\value{
A list. \code{findings} is as for \code{\link{sd_wait}}. \code{judgement} has a \code{sentence} and
a \code{status}, which is \code{"converged"}, \code{"suspect"}, \code{"doubtful"} or
\code{"not_converged"}. \code{parameters} is a data frame with a row for each, which
\code{as.data.frame} also gives. \code{chains} and \code{draws} count what is kept after
\code{burn_in}, and \code{notes} has any remarks.
}
\examples{
\dontrun{
sd_summary(draws)
sd_summary(Sys.glob("output_*.csv"), rule = sd_rule(ess = 1000))$judgement$status
}
}
