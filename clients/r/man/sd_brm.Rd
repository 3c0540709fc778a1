\name{sd_brm}
\alias{sd_brm}
\title{Fit a brms model until it has converged}
\description{
Takes the place of \code{brms::brm}, and samples as \code{\link{sd_cmdstanr}} does.
}
\usage{
sd_brm(formula, data, ..., chains = NULL, iter = NULL, warmup = NULL, cores = NULL,
       fit = NA, file = NULL, backend = NULL, rule = sd_rule(),
       name = NULL, monitor = NULL, progress = interactive(),
       continue_from = NULL)
}
\arguments{
\item{formula, data, ..., chains, fit}{As for \code{brm}, such as \code{family}, \code{prior},
  \code{control}, \code{threads} and \code{seed}; but not \code{algorithm}, \code{future} or
  \code{empty}. There are four chains by default.}
\item{iter}{A cap on each chain's iterations, warm-up included.}
\item{warmup}{By default half of \code{iter}, or 1,000 without it.}
\item{cores}{Has no effect, since all the chains run at once.}
\item{file}{As for \code{brm}. A saved fit that had not converged warns again when it is read.
  One that is being continued is replaced.}
\item{backend}{\code{"cmdstanr"} or \code{"rstan"}. The default is the option \code{brms.backend}, or
  else \pkg{cmdstanr} if it and CmdStan are installed. RStan's draws pass through its CSV files,
  which have six significant digits, and it takes at most a million draws unless given a cap.}
\item{rule, name, monitor, progress}{As for \code{\link{sd_cmdstanr}}.}
\item{continue_from}{An earlier run to go on from: what this function returned, or a run, its name or
  its id. See \link{continue_from}. With a \code{brmsfit}, leave out \code{formula} and \code{data}.}
}
\details{
The rule's patterns and the findings use the names in \code{stancode(fit)}, such as \code{b[1]} and
\code{sd_1[1]}, since brms gives its own only after the sampling. \code{sd_summary(fit)} uses those
of brms. \code{update} samples a fixed length, as it does for any fit.
}
\value{
A \code{brmsfit} cut to the verdict's range. Its attributes and warnings, and the effect of an
interrupt, are as for \code{\link{sd_cmdstanr}}.
}
\examples{
\dontrun{
fit <- sd_brm(count ~ zAge + (1 | patient), brms::epilepsy, family = poisson())
summary(fit)
fit <- sd_brm(continue_from = fit, rule = sd_rule(ess = 4000))
}
}
