\name{continue_from}
\alias{continue_from}
\title{Going on from an earlier run}
\description{
With \code{continue_from}, a driver starts a new run that holds an earlier run's draws, and samples on
from the last of them. A stricter rule then costs only the extra draws. The result has the old and the
new draws over the new verdict's range. If the held draws already pass, it has only those.
}
\details{
The earlier run must have ended, or have lost its sampler. Its verdict stays as it is. The count of
chains and the thinning are its own, and so are Stan's \code{max_treedepth} and \code{adapt_delta}
unless you give them. \code{max_draws} and a sampler's own cap count the held draws too. Initial
values have no effect, and the earlier run's seed does not repeat its random numbers.

A driver refuses to go on if the model's code, its data, the thinning or the recorded nodes have
changed. It warns that it cannot check this if the earlier run was not made by a driver. It does not
see a change in a file that Stan includes, or in a function that a NIMBLE model calls.
}
\section{Tuning}{
The driver saves its sampler's state with the run, up to 32 MiB, so the next R session can go on too.
\describe{
\item{CmdStan}{Each chain keeps its step size and metric, and has no second warm-up. The result's
  files have none of the first one.}
\item{RStan}{It cannot be given a metric, so the chains warm up again from their last draws.}
\item{NIMBLE}{The values, the samplers' tuning and the random numbers go on as in one long call. With
  other samplers, the chains have a new burn-in.}
\item{JAGS}{With the same model object, the draws are those of one long call. If you have updated it
  since, the chains go on from where they are. Any other model object, or one read from a file, is
  compiled again at the saved state. JAGS cannot save its tuning, so samplers that adapt then do so
  again.}
}
If JAGS or NIMBLE was killed or failed, there is no saved state. The chains then start from their last
draws with new seeds and a new burn-in, of 1,000 iterations unless you give one. There is a message
whenever a sampler tunes again.
}
\examples{
\dontrun{
fit <- sd_cmdstanr(model, data)
fit <- sd_cmdstanr(model, data, rule = sd_rule(ess = 4000), continue_from = fit)
}
}
