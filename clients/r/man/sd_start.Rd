\name{sd_start}
\alias{sd_start}
\alias{sd_open}
\title{Start or open a run}
\description{
A run is a set of chains that one monitor judges together. \code{sd_start} starts a new one, even
if the name has been used. \code{sd_open} finds an existing one, live or finished, from any process.
}
\usage{
sd_start(name, names, chains = 4, rule = sd_rule(), sequential = FALSE,
         groups = NULL, monitor = NULL, max_treedepth = NULL,
         rejoin_within = NULL, continue_from = NULL, most_draws = NULL)
sd_open(name, monitor = NULL)
}
\arguments{
\item{name}{The run's name. For \code{sd_open}, the newest run with this name, or a run's id.}
\item{names}{A name for each value of a draw. Names that end in \code{__} are sampler statistics,
  as in Stan.}
\item{chains}{The number of chains.}
\item{rule}{When to stop, from \code{\link{sd_rule}}.}
\item{sequential}{Whether the chains run one after another.}
\item{groups}{A label for each chain, where the chains of a group depend on each other.}
\item{monitor}{The path of a connection file. The default is \env{STREAMDIAG_MONITOR}, or else your
  own monitor, which the \command{streamdiag} command starts if need be. That command is looked for
  in \env{STREAMDIAG_COMMAND} and then on the \env{PATH}.}
\item{max_treedepth}{The sampler's limit on a \code{treedepth__} column, if it is not 10.}
\item{rejoin_within}{How long a chain whose sampler has died may take to come back, before the run
  ends \code{failed}: seconds, a \code{difftime}, or a time such as \code{"2h"}. The default is 30 s.}
\item{continue_from}{An earlier run whose draws this one begins with: a run, its name or id, or a
  driver's result. \code{names}, \code{chains} and \code{groups} are then that run's. Start each chain
  from its last row in \code{sd_draws(run, all = TRUE)}, with a new seed, and push only the new
  draws. See \link{continue_from}.}
\item{most_draws}{The most draws of a chain that the sampler can make, if there is such a limit.
  \code{max_draws} cannot be raised past it.}
}
\value{A run, with the elements \code{id}, \code{name}, \code{names}, \code{chains} and
\code{held}, the count of draws that each chain has from an earlier run.}
\section{Errors}{
Every error of this package has the class \code{streamdiag_error}, and one of
\code{streamdiag_input}, \code{streamdiag_monitor}, \code{streamdiag_undelivered},
\code{streamdiag_timeout}, \code{streamdiag_abandoned} and \code{streamdiag_sampler}.
}
\seealso{\code{\link{sd_push}}, \code{\link{sd_wait}}, \code{\link{sd_jags}}}
