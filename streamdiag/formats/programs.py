"""What is known of the tables that each program writes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from streamdiag.model.names import ARVIZ_STATISTICS


class Program(NamedTuple):
    header: str = "(?!)"  # matches the start of its column names, joined by tabs
    comment: str = "(?!)"  # or matches the start of one of its opening comments
    bookkeeping: tuple[str, ...] = ()
    weight: str | None = None  # the column that counts how often the chain stayed at a row
    # These columns add up to `posterior`, with their factors, unless the chain is tempered.
    posterior: tuple[str, Mapping[str, float]] | None = None
    last_warmup: float | None = None  # rows whose counter is at most this are warm-up
    is_log: bool = True  # it ends every row with a line end, so a row without one is cut short
    reserves_dots: bool = False  # its own columns start with a dot, and all others are draws


PLAIN = Program(is_log=False)
# The first that matches is taken.
PROGRAMS = {
    "cobaya": Program(
        r"weight\tminuslogpost\b",
        weight="weight",
        posterior=("minuslogpost", {"minuslogprior": 1, "chi2": 0.5}),
    ),
    "getdist": Program(weight="weight"),  # known by the file of names beside it
    "cosmosis": Program(comment=r"#n_varied=|#sampler=", weight="weight"),
    "nonmem": Program(r"ITERATION\t.*OBJ$", last_warmup=0),
    "phylobayes": Program(
        r"(iter|cycle|time)\t(time\ttopo|#?treegen\ttime|time\tloglik\tlength)\b",
        bookkeeping=("time", "topo", "treegen", "#treegen"),
    ),
    "bayestraits": Program(
        r"Iteration\t(Lh|Tree No)\b", bookkeeping=("Harmonic Mean", "HMean", "Elapsed Seconds")
    ),
    "beast": Program(r"(state|Sample)\t"),  # G-PhoCS's logs start alike
    "mrbayes": Program(r"Gen\t"),
    "revbayes": Program(r"Iteration\t"),
    "posterior": Program(r"(.*\t)?\.chain\t\.iteration\t", is_log=False, reserves_dots=True),
}


def recognised(labels: Sequence[str], comments: Sequence[str]) -> Program:
    header = "\t".join(labels)
    for program in PROGRAMS.values():
        comment = re.compile(program.comment)
        if re.match(program.header, header) or any(map(comment.match, comments)):
            return program
    return PLAIN


def _unjudged(names: str) -> dict[str, str]:
    return {name: f"{name}__" for name in names.split()}


# Each sampler's statistics, and the names that they have here.
_SHARED = {name: ours for name, ours in ARVIZ_STATISTICS.items() if name != "lp"}
STATISTICS = {
    "ArviZ": {  # with those that PyMC, nutpie and NumPyro give it
        **_SHARED,
        **dict.fromkeys(("divergent", "is_divergent"), "divergent__"),
        **dict.fromkeys(("depth", "treedepth"), "treedepth__"),
        **dict.fromkeys(("tree_size", "num_steps", "n_leapfrog"), "n_leapfrog__"),
        **dict.fromkeys(("mean_tree_accept", "accept_prob", "accept_stat"), "accept_stat__"),
        "stepsize": "stepsize__",
        **_unjudged(
            "divergences energy_error max_energy_error step_size_bar step_size_nom tune tuning "
            "process_time_diff perf_counter_diff perf_counter_start largest_eigval "
            "smallest_eigval index_in_trajectory reached_max_treedepth maxdepth_reached "
            "mean_tree_accept_sym mean_accept_prob potential_energy"
        ),
    },
    "PyMC's Metropolis": _unjudged("accept accepted scaling tune"),
    "Turing": {
        **{name: ours for name, ours in _SHARED.items() if "_" in name},
        "numerical_error": "divergent__",
        "hamiltonian_energy": "energy__",
        **_unjudged(
            "is_accept is_adapt nom_step_size log_density logprior loglikelihood "
            "hamiltonian_energy_error max_hamiltonian_energy_error"
        ),
    },
}
# A parameter may well have one of these names, so they are no sign of a sampler.
PLAIN_WORDS = ("energy", "depth", "tune", "tuning", "scaling", "divergences")
# How ArviZ's `to_dataframe` and its like head a statistic.
GROUPED_STATISTIC = re.compile(r"\('sample_stats', '(\w+)'\)|sample_stats[._/](\w+)")

# Names only suggest these roles; the values must bear them out.
COUNTER = re.compile(
    r"\.?(it|iter|iterations?|draw|state|gen|generation|sample|step|cycle)(__)?", re.IGNORECASE
)
ROW_NAME = re.compile(r"|Unnamed: 0|\.\.\.1|Column1")
CHAIN = re.compile(r"\.?chains?(__|[ _.]?(id|no|num|number|index))?|replicate_id", re.IGNORECASE)
RUN = re.compile(r"(run|rep|replicate|worker|thread)([ _.]?(id|no|name))?", re.IGNORECASE)
TEXT_CHAIN = re.compile(r".*chain.*|\.?id|file(name)?|source|seed|job", re.IGNORECASE)
CHAIN_LABEL = re.compile(r"(.*(chain|run|rep|replicate|seed)|c|ch)[ _.:-]?\d+(\.\w+)?", re.I)
WALKER = re.compile(r"\.?walkers?(__|[ _.]?(id|no|num|number|index))?", re.IGNORECASE)
WEIGHT = re.compile(r"\.?(weights?|mult|multiplicity)", re.IGNORECASE)
LIKELIHOOD = re.compile(r"-?(log|ln)?[ _]?like(lihood)?|chi2", re.IGNORECASE)
WARMUP = re.compile(r"\.?(is_)?warm_?up(__)?|(tune|tuning)__", re.IGNORECASE)
LONG_FORM = (
    re.compile(r"\.?(variable|parameters?|param|name|term)", re.IGNORECASE),
    re.compile(r"\.?value", re.IGNORECASE),
)

# One '#' only: CosmoSIS copies the settings of samplers that it did not use after '##'.
ENSEMBLE = re.compile(r"\.ensemble")  # in an export, where each chain is one walker
WALKER_COUNT = re.compile(r"#(?!#).*\b(?:n_?|num_)?walkers\s*[=:]\s*([1-9]\d*)\b", re.IGNORECASE)

# Signs of output that is no Markov chain of the posterior.
APPROXIMATION = re.compile(r"log_g__|log_q__|lp_approx__")
IMPORTANCE_WEIGHT = re.compile(r"\.?((log|ln|importance)[ _.]?(weights?|wt))(__)?", re.IGNORECASE)
OTHER_SAMPLER = re.compile(
    r"#sampler=(multinest|polychord|dynesty|nautilus|pocomc|pmc|importance|apriori|grid|gridmax"
    r"|snake|star|list|maxlike|minuit|fisher|abc)\s*$"
)

# The names of the files that samplers write beside their chains.
COMPANION = re.compile(
    "|".join(
        {
            "Cobaya, GetDist": r"\.(paramnames|ranges|covmat|progress|checkpoint|yaml|locked"
            r"|dill_pickle|ini|inputparams|likelihoods|(minimum|bestfit)(\.txt)?)$",
            "CmdStan": r"_(config|metric)\.json$|[-_]std(out|err)\.txt$"
            r"|-(profile|diagnostic)([-_]\d+)?\.csv$",
            "QUESO": r"^sipOutput",
            "MrBayes": r"\.(t|mcmc|ckp~?|nex|[ptvl]stat|parts|trprobs|tre)$",
            "BEAST": r"\.(trees|xml|state|state\.new|ops)$",
            "PhyloBayes": r"\.(treelist|param|monitor)$",
            "BayesTraits": r"\.(Schedule|Stones|VarRates)\.txt$",
            "posteriordb": r"\.info\.json$",
        }.values()
    )
)
