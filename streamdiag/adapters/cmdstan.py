"""CmdStan: follow the files that cmdstanpy's processes write, end them, and mend the files."""

import contextlib
import copy
import logging
import math
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from streamdiag.adapters import stan_resuming
from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import Duration, Session, refuse, with_shared_options
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.formats.follower import Follower
from streamdiag.formats.stan import mend_in_place
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("cmdstan"):
    import cmdstanpy

INTERNALS: Internals = {
    "cmdstanpy:CmdStanModel": ["_run_cmdstan"],
    "cmdstanpy.stanfit:RunSet": ["_args", "_retcodes", "cmd", "csv_files", "get_err_msgs"],
}
_IS_VERSION_1 = version("cmdstanpy").startswith("1.")
# What is needed to build the fit from the mended files.
FIT_INTERNALS: Internals = (
    {
        "cmdstanpy.cmdstan_args:CmdStanArgs": ["method_args"],
        "cmdstanpy.cmdstan_args:SamplerArgs": ["iter_sampling", "save_warmup", "thin"],
    }
    if _IS_VERSION_1
    else {
        "cmdstanpy:CmdStanMCMC": ["from_files"],
        "cmdstanpy.stanfit:RunSet": [
            *("chain_ids", "config_files", "diagnostic_files", "metric_files", "profile_files"),
            "stdout_files",
        ],
    }
)
_MOST_ITERATIONS = 2**30  # CmdStan counts them, warm-up included, in an int
# CmdStan writes 8 KB at a time, so a chain that we end has made up to about 100 draws too many.
# With a cap of fewer draws than this, it ends by itself instead, and the cap cannot be raised.
_LONG_RUN = 10_000
_ENDED_BY_SIGNAL = re.compile(" error: (code '-|terminated by signal)")


@with_shared_options
def sample(
    model: Any,
    data: Any = None,
    *,
    chains: int | None = None,
    rule: Rule | None = None,
    name: str | None = None,
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`CmdStanModel.sample` until the rule passes. Returns the verdict's fit, and the verdict.

    `data` and `options` go to `model.sample`; `iter_sampling` there is the cap.
    There are 4 `chains` by default. A continued run has its tuning, and no warm-up.
    """
    if not isinstance(model, cmdstanpy.CmdStanModel):
        raise InputError(f"model is {model!r:.80}. Give a cmdstanpy.CmdStanModel.")
    check_internals(INTERNALS)
    check_internals(FIT_INTERNALS)
    refuse(options, "timeout", "Use Rule(max_time=...), which keeps the draws.")
    progress = options.pop("show_progress", True) and progress
    name = name or model.name
    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    chains, iterations = session.chains_for(chains), options.pop("iter_sampling", None)
    keeps_warmup = options.get("save_warmup", False)
    options |= {
        "chains": chains,
        "parallel_chains": chains,  # or some chains would not start until others end
        "force_one_process_per_chain": True,
        "save_warmup": not options.get("fixed_param"),  # the rule counts it
        "show_progress": False,
    }
    if earlier := session.earlier:
        options = stan_resuming.options_after(earlier, options)
    thin = whole_number("thin", options.get("thin") or 1)
    if iterations is not None:
        session.take_length(math.ceil(whole_number("iter_sampling", iterations) / thin))
    elif session.rule.max_draws and session.rule.max_draws < _LONG_RUN:
        session.take_length(session.rule.max_draws)
    session.max_treedepth, session.most_draws = options.get("max_treedepth"), session.length

    with session:
        if earlier:
            trial = stan_resuming.trial(earlier, model, data, options)
            session.check_columns(trial.column_names, chains)
            stan_resuming.check_model(earlier, trial)
            session.open(trial.column_names, chains)
        most = thin * (session.length - session.held) if session.length else _MOST_ITERATIONS
        options["iter_sampling"] = min(most, _MOST_ITERATIONS)
        if not session.over:
            with contextlib.closing(_Processes(model, data, options)) as stan, session.sampling():
                _follow(session, stan, options)
        session.finish(lambda chain: _draws_in(Path(stan.runset.csv_files[chain])))
        if not min(session.sent):  # Stan must write files without draws, for the held ones
            options = stan_resuming.without_warmup(options) | {"iter_sampling": 0}
            with contextlib.closing(_Processes(model, data, options)) as stan:
                wait([stan.job])
        keeps_warmup = keeps_warmup and options["save_warmup"]
        return _mended_fit(session, stan.runset, keeps_warmup), session.verdict


class _Processes:
    """`model.sample` in a thread. cmdstanpy has no way to end it early, nor to name its files."""

    def __init__(self, model: Any, data: Any, options: dict[str, Any]) -> None:
        self.runset: Any = None
        self.failed = threading.Event()
        self._model = model
        self._ended: set[int] = set()  # the chains that were ended because they reached the cap
        copied = copy.copy(model)
        copied._run_cmdstan = self._run_chain
        cmdstanpy.utils.get_logger().addFilter(self._is_worth_logging)
        self._thread = ThreadPoolExecutor(1, "streamdiag cmdstan")
        self.job = self._thread.submit(copied.sample, data, **options)

    def close(self) -> None:
        while not self.job.done():
            self._terminate(range(self.runset.chains if self.runset else 0))
            wait([self.job], timeout=0.05)
        self._thread.shutdown()
        cmdstanpy.utils.get_logger().removeFilter(self._is_worth_logging)

    def end(self, chains: set[int]) -> None:
        if new := chains - self._ended:
            self._ended |= new
            self._terminate(new)

    def _run_chain(self, runset: Any, idx: int, **options: Any) -> None:
        self.runset = runset
        try:
            self._model._run_cmdstan(runset, idx, **options)
        finally:
            if runset._retcodes[idx] and idx not in self._ended:
                self.failed.set()

    def _terminate(self, chains: Iterable[int]) -> None:
        """Only children of this process that run one of this fit's own commands."""
        commands = [self.runset.cmd(chain) for chain in chains]
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline() in commands:
                    child.terminate()

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Being ended is no error, and the progress display says when chains start and end."""
        message = record.getMessage()
        return not (message.endswith(" processing") or _ENDED_BY_SIGNAL.search(message))


def _follow(session: Session, stan: _Processes, options: dict[str, Any]) -> None:
    followers: list[Follower] = []
    is_saved = False
    while not session.over:
        # Shorter than a batch, since Stan goes on sampling while its files are read.
        has_ended = bool(wait([stan.job], timeout=session.batch_seconds - 0.1).done)
        if stan.runset:
            followers = followers or [Follower(Path(p)) for p in stan.runset.csv_files]
        for chain, follower in enumerate(followers):
            _send_new(session, chain, follower, len(followers))
        session.listen()
        if min(session.sent, default=0) and not is_saved:
            paths, is_saved = [follower.path for follower in followers], True
            session.saver.save("cmdstan", stan_resuming.tuning_in(paths, options))
        if session.sent and session.cap != session.length:  # else they end there by themselves
            room = session.cap - session.held
            stan.end({chain for chain, sent in enumerate(session.sent) if sent >= room})
        if (has_ended or stan.failed.is_set()) and not session.over:
            stan.close()
            stan.job.result()  # raises cmdstanpy's account of what went wrong
            return


def _send_new(session: Session, chain: int, follower: Follower, chains: int) -> None:
    size = follower.size()  # read no further, or a fast chain could hold up the others
    while follower.position < size and (blocks := follower.poll()) is not None:
        if follower.names and not session.sent:
            session.open(follower.names, chains)
        for block in blocks:
            session.send(chain, block.values, warmup=block.warmup)


def _draws_in(path: Path) -> Array:
    polls = iter(Follower(path).poll, None)
    return np.concatenate([each.values for blocks in polls for each in blocks if not each.warmup])


def _mended_fit(session: Session, runset: Any, keeps_warmup: bool) -> Any:
    paths, kept = list(map(Path, runset.csv_files)), session.kept
    if session.earlier:
        held = session.held_rows()
        stan_resuming.insert_draws(paths, held)
        kept = slice(kept.start, kept.stop + held.shape[1])
    mend_in_place(paths, kept.start, kept.stop, warmup=keeps_warmup)
    if errors := runset.get_err_msgs():
        cmdstanpy.utils.get_logger().warning("Non-fatal error during sampling:\n%s", errors)
    if _IS_VERSION_1:  # its `from_csv` would forget the chains' ids and the depth limit
        asked = runset._args.method_args
        asked.iter_sampling, asked.save_warmup = (
            (kept.stop - kept.start) * (asked.thin or 1),
            keeps_warmup,
        )
        return cmdstanpy.CmdStanMCMC(runset)  # type: ignore[call-arg]
    return cmdstanpy.CmdStanMCMC.from_files(
        runset.csv_files,
        runset.config_files,
        metric_files=runset.metric_files or None,
        stdout_files=runset.stdout_files,
        diagnostic_files=runset.diagnostic_files or None,
        profile_files=runset.profile_files or None,
        chain_ids=runset.chain_ids,
        sig_figs=runset._args.sig_figs,
    )
