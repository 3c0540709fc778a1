\name{sd_push}
\alias{sd_chain}
\alias{sd_push}
\alias{sd_flush}
\alias{sd_close}
\alias{sd_fail}
\title{Send draws, and learn when to stop}
\description{
\code{sd_push} copies draws. It never waits for the monitor, and never fails because the monitor is
slow or dead. \code{sd_flush} waits until the monitor has stored every draw so far; call it before
saving a checkpoint. \code{sd_close} flushes and ends a chain, which caps the length of the others.
\code{sd_fail} flushes and reports that the sampler has died: the other chains warn, and the run ends
\code{failed} unless the chain rejoins in time.
}
\usage{
sd_chain(run, index, start = NULL, warmup_start = 0)
sd_push(chain, draws, warmup = FALSE)
sd_flush(x)
sd_close(x)
sd_fail(x, error)
}
\arguments{
\item{run}{From \code{\link{sd_start}} or \code{\link{sd_open}}.}
\item{index}{Which chain, from 1. The monitor's messages and views count from 0.}
\item{start, warmup_start}{For a sampler that restarts from a checkpoint: how many draws, and how
  many warm-up draws, it had made by then.}
\item{chain}{From \code{sd_chain}.}
\item{draws}{One draw as a vector, or a matrix with a draw in each row. Values are taken in the
  order of the run's names, or by name if they carry exactly those names.}
\item{warmup}{Whether these are warm-up draws, which must come first.}
\item{x}{A chain, or a run for all the chains that this process has pushed to.}
\item{error}{The cause, as a condition or a string.}
}
\details{
Draws are sent during these calls, since R has no background thread. A run or a chain may be passed
to the workers of package \pkg{parallel}; each worker must close its chain before it returns.

If the monitor is away for 20 seconds, \code{sd_flush} and \code{sd_close} save the unsent draws and
raise a \code{streamdiag_undelivered} error. Its message has the command that delivers them, and
its element \code{folder} says where they are.
}
\value{\code{sd_push} returns \code{TRUE} once the chain should stop. \code{sd_chain} returns a
chain, and the others return \code{x} invisibly.}
\examples{
\dontrun{
run <- sd_start("normal", c("a", "b"), chains = 1)
chain <- sd_chain(run, 1)
repeat if (sd_push(chain, rnorm(2))) break
sd_close(chain)
sd_wait(run)
}
}
