\name{sd_wait}
\alias{sd_wait}
\alias{sd_verdict}
\alias{sd_stop}
\alias{sd_draws}
\alias{sd_status}
\alias{sd_events}
\title{A run's verdict, draws and progress}
\description{
\code{sd_wait} blocks until the verdict, through any restart of the monitor. \code{sd_verdict} does
not block. \code{sd_stop} stops the samplers and keeps the draws.
}
\usage{
sd_wait(run, timeout = Inf, keep_waiting = FALSE)
sd_verdict(run)
sd_stop(run)
sd_draws(run, all = FALSE, warmup = FALSE)
sd_status(run)
sd_events(run)
}
\arguments{
\item{run}{From \code{\link{sd_start}} or \code{\link{sd_open}}.}
\item{timeout}{Seconds until a \code{streamdiag_timeout} error.}
\item{keep_waiting}{Whether to wait on for samplers to rejoin when all have gone. Otherwise that is a
  \code{streamdiag_abandoned} error. A sampler that is only busy has not gone.}
\item{all}{Return every draw that all the chains have, and not only the verdict's range.}
\item{warmup}{Return the warm-up draws instead.}
}
\value{
The first three return a verdict; \code{sd_verdict} returns \code{NULL} while the run goes on. Its
\code{status} is \code{"converged"}, \code{"suspect"}, \code{"out_of_budget"}, \code{"failed"},
\code{"stopped"} or \code{"ended"}. It speaks of draws \code{burn_in + 1} to \code{draws} of every
chain. \code{findings} lists the causes of any trouble, gravest first, each with a \code{kind}, a
\code{message}, a \code{remedy}, and the \code{parameters} and \code{chains} at fault. Those chains
count from 0, as in the message. \code{blockers} lists the unmet conditions.

\code{sd_draws} returns an array of iterations by chains by variables, as package \pkg{posterior}
takes it. \code{sd_status} and \code{sd_events} return the monitor's records as lists.
}
