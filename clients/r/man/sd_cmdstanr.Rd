\name{sd_cmdstanr}
\alias{sd_cmdstanr}
\title{Sample a Stan model until it has converged}
\description{
Takes the place of a \pkg{cmdstanr} model's \code{$sample()}. The chains run under
\command{streamdiag watch}, so that command is needed even with a \code{monitor}. With a
\code{seed}, the result is the same every time, and its draws are those of \code{$sample()}.
}
\usage{
sd_cmdstanr(model, data = NULL, ..., rule = sd_rule(), name = NULL,
            monitor = NULL, progress = interactive(), continue_from = NULL)
}
\arguments{
\item{model}{From \code{cmdstanr::cmdstan_model}.}
\item{data, ...}{As for \code{$sample()}, by name, with three differences. \code{iter_sampling} is
  only a cap. All the chains run at once, whatever \code{parallel_chains} is. \code{save_warmup} is
  \code{TRUE} by default, so that the monitor sees the warm-up and an easy model can stop sooner.}
\item{rule}{From \code{\link{sd_rule}}. With no other cap and no \code{max_time}, a chain takes at
  most 100,000 draws.}
\item{name}{The run's name. The default is the model's, with a random ending.}
\item{monitor}{As for \code{\link{sd_start}}.}
\item{progress}{Whether to show the count of draws, the worst R-hat and ESS, each finding as it is
  made, and the verdict.}
\item{continue_from}{An earlier run to go on from: what this function returned, or a run, its name or
  its id. See \link{continue_from}.}
}
\value{
A \code{CmdStanMCMC} whose draws and files are cut to the verdict's range, with the attributes
\code{verdict} and \code{run}, the run's id. Any verdict but \code{converged} also gives a warning,
with the findings first. So does an \code{init} that starts all the chains at one point.

An interrupt, or the death of a chain, returns the draws so far, as \code{stopped}; during warm-up it
is an error. If the monitor is lost, all the draws are returned with a warning and no verdict.

CmdStan writes its profiles and the time of each phase only if it runs to its end, so
\code{$profiles()} is not available and \code{$time()} has only the totals.
}
\examples{
\dontrun{
fit <- sd_cmdstanr(model, data, seed = 1, adapt_delta = 0.95, rule = sd_rule(ess = 1000))
fit$summary()
attr(fit, "verdict")
}
}
