\name{sd_nimble}
\alias{sd_nimble}
\title{Sample a NIMBLE model until it has converged}
\description{
Takes the place of \code{nimble::runMCMC}. All the chains run at once, each in a forked copy of this
R process, so \code{mcmc} and its model are left as they were.
}
\usage{
sd_nimble(mcmc, niter = NULL, nburnin = 0, thin = NULL, nchains = NULL,
          inits = NULL, setSeed = FALSE, rule = sd_rule(), name = "nimble",
          monitor = NULL, progress = interactive(), continue_from = NULL)
}
\arguments{
\item{mcmc}{From \code{nimble::buildMCMC}, and best compiled. Its \code{monitors} are judged and
  returned; \code{monitors2}, WAIC and derived quantities are not.}
\item{niter}{A cap on each chain's iterations, \code{nburnin} included.}
\item{nburnin}{Iterations to run and discard. The monitor sees them as warm-up, so an easy model can
  stop sooner, and it drops any further burn-in that is needed. Give one for a sampler that tunes
  itself during it, as HMC does; NIMBLE then records none of it, so none is sent.}
\item{thin}{Keep one iteration in this many. The default is that of the MCMC's configuration.}
\item{nchains, inits}{As for \code{runMCMC}, with four chains by default. There is a warning if all the chains start at one
  point, as they do if the model has initial values and \code{inits} is not given.}
\item{setSeed}{As for \code{runMCMC}, whose draws are then the same. With \code{FALSE}, each chain's
  seed comes from R's generator, so \code{set.seed} fixes the result.}
\item{rule, name, monitor, progress}{As for \code{\link{sd_jags}}.}
\item{continue_from}{An earlier run to go on from: what this function returned, or a run, its name or
  its id. See \link{continue_from}.}
}
\value{An \code{mcmc.list}, as for \code{\link{sd_jags}}.}
\examples{
\dontrun{
draws <- sd_nimble(compiled_mcmc, inits = function() list(mu = rnorm(1, 0, 10)))
attr(draws, "verdict")
}
}
