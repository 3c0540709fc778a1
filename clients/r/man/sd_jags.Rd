\name{sd_jags}
\alias{sd_jags}
\title{Sample a JAGS model until it has converged}
\description{
Takes the place of \code{rjags::coda.samples}. The monitor chooses the burn-in and the length, and a
model with fixed seeds gives the same result every time.
}
\usage{
sd_jags(model, variable.names, rule = sd_rule(), thin = NULL, name = "jags",
        monitor = NULL, progress = interactive(), deviance = FALSE,
        n.burnin = 0, continue_from = NULL)
}
\arguments{
\item{model}{From \code{rjags::jags.model}. Give its chains dispersed starting values: by default
  JAGS starts them all at one point, where R-hat cannot see a second mode. That gives a warning.}
\item{variable.names}{The nodes to record and judge. With \code{continue_from}, by default the
  earlier run's.}
\item{rule}{From \code{\link{sd_rule}}. With neither \code{max_draws} nor \code{max_time}, a chain
  takes at most 100,000 draws. A run that its budget cannot mend ends early as \code{failed}, unless
  \code{give_up} is \code{FALSE}.}
\item{thin}{Keep one iteration in this many. The default is 1, or the earlier run's.}
\item{name, monitor}{As for \code{\link{sd_start}}.}
\item{progress}{Whether to show the count of draws, the worst R-hat and ESS, each finding as it is
  made, and the verdict.}
\item{deviance}{Whether to send the log likelihood as \code{loglik__}, by which the monitor tells a
  trapped chain from a second mode. It is neither judged nor returned, and changes no draw. It loads
  JAGS's \code{dic} module, and costs one evaluation of the likelihood a draw, which can be more than
  the draw itself. A \code{"deviance"} in \code{variable.names} serves the same end, and is also
  judged and returned.}
\item{n.burnin}{Iterations to run and discard, in place of a call of \code{update}. The monitor sees
  them as warm-up, so an easy model can stop sooner. It drops any further burn-in that is needed. If
  the model's adaptation is incomplete, it goes on through these iterations, which are then not sent.}
\item{continue_from}{An earlier run to go on from: what this function returned, or a run, its name or
  its id. See \link{continue_from}.}
}
\value{
An \code{mcmc.list} cut to the verdict's range, with the attributes \code{verdict} and \code{run},
the run's id. Any verdict but \code{converged} also gives a warning, with the findings first. An
interrupt returns the draws so far as \code{stopped}, and an error in the sampler as \code{failed}. If
the monitor is lost, all the draws are returned with a warning and no verdict.

The model is left a little past the last draw returned, by an amount that differs between runs.
}
\examples{
\dontrun{
draws <- sd_jags(model, c("mu", "tau"), sd_rule(ess = 1000))
attr(draws, "verdict")
draws <- sd_jags(model, rule = sd_rule(ess = 4000), continue_from = draws)
}
}
