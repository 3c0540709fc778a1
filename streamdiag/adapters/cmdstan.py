"""CmdStan: follow the files that cmdstanpy's processes write, end them, and mend the files."""

import contextlib
import copy
import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import BATCH_SECONDS, Duration, Session, refuse
from streamdiag.client.locator import MonitorArgument
from streamdiag.formats.follower import Follower
from streamdiag.formats.stan import mend_in_place
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.rule import Rule
from streamdiag.model.spec import REJOIN_SECONDS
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
_ENDED_BY_SIGNAL = re.compile(" error: (code '-|terminated by signal)")


def sample(
    model: Any,
    data: Any = None,
    *,
    chains: int = 4,
    rule: Rule | None = None,
    name: str | None = None,
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = REJOIN_SECONDS,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`CmdStanModel.sample` until the rule passes. Returns the verdict's fit, and the verdict.

    `data` and `options` go to `model.sample`; `iter_sampling` there is the cap.
    `rule`, `name`, `monitor` and `rejoin_within` are as for `streamdiag.start`. `progress` shows
    the run as it goes, `store_ignored=False` leaves what the rule does not judge out of the stored
    run, and `keep=False` deletes that run once the result is built.
    """
    if not isinstance(model, cmdstanpy.CmdStanModel):
        raise InputError(f"model is {model!r:.80}. Give a cmdstanpy.CmdStanModel.")
    check_internals(INTERNALS)
    check_internals(FIT_INTERNALS)
    refuse(options, "timeout", "Use Rule(max_time=...), which keeps the draws.")
    chains, thin = whole_number("chains", chains), whole_number("thin", options.get("thin") or 1)
    iterations = options.pop("iter_sampling", None)
    draws = None if iterations is None else -(-whole_number("iter_sampling", iterations) // thin)
    progress = options.pop("show_progress", True) and progress
    keeps_warmup = options.get("save_warmup", False)

    with Session(
        name or model.name,
        rule,
        monitor,
        progress,
        draws,
        keep=keep,
        store_ignored=store_ignored,
        rejoin_within=rejoin_within,
    ) as session:
        session.max_treedepth = options.get("max_treedepth")
        options |= {
            "chains": chains,
            "parallel_chains": chains,  # or some chains would not start until others end
            "force_one_process_per_chain": True,
            "iter_sampling": min(thin * session.cap_for(chains, 1), _MOST_ITERATIONS),
            "save_warmup": not options.get("fixed_param"),  # the monitor shows its progress
            "show_progress": False,
        }
        with contextlib.closing(_Processes(model, data, options)) as stan, session.sampling():
            _follow(session, stan)
        kept = session.finish(lambda chain: _draws_in(Path(stan.runset.csv_files[chain])))
        return _mended_fit(stan.runset, kept, keeps_warmup), session.verdict


class _Processes:
    """`model.sample` in a thread. cmdstanpy has no way to end it early, nor to name its files."""

    def __init__(self, model: Any, data: Any, options: dict[str, Any]) -> None:
        self.runset: Any = None
        self.failed = threading.Event()
        self._model = model
        twin = copy.copy(model)
        twin._run_cmdstan = self._run_chain
        cmdstanpy.utils.get_logger().addFilter(self._is_worth_logging)
        self._thread = ThreadPoolExecutor(1, "streamdiag cmdstan")
        self.job = self._thread.submit(twin.sample, data, **options)

    def close(self) -> None:
        while not self.job.done():
            for process in self._running():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            wait([self.job], timeout=0.05)
        self._thread.shutdown()
        cmdstanpy.utils.get_logger().removeFilter(self._is_worth_logging)

    def _run_chain(self, runset: Any, idx: int, **options: Any) -> None:
        self.runset = runset
        try:
            self._model._run_cmdstan(runset, idx, **options)
        finally:
            if runset._retcodes[idx]:
                self.failed.set()

    def _running(self) -> Iterator[psutil.Process]:
        """Only children of this process that run one of this fit's own commands."""
        if self.runset:
            commands = [self.runset.cmd(chain) for chain in range(self.runset.chains)]
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if child.cmdline() in commands:
                        yield child

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Being ended is no error, and the progress display says when chains start and end."""
        message = record.getMessage()
        return not (message.endswith(" processing") or _ENDED_BY_SIGNAL.search(message))


def _follow(session: Session, stan: _Processes) -> None:
    followers: list[Follower] = []
    while not session.over:
        has_ended = bool(wait([stan.job], timeout=BATCH_SECONDS / 2).done)
        if stan.runset:
            followers = followers or [Follower(Path(p)) for p in stan.runset.csv_files]
        for chain, follower in enumerate(followers):
            _send_new(session, chain, follower, len(followers))
        session.listen()
        if (has_ended or stan.failed.is_set()) and not session.over:
            stan.close()
            stan.job.result()  # raises cmdstanpy's account of what went wrong
            return


def _send_new(session: Session, chain: int, follower: Follower, chains: int) -> None:
    size = follower.size()  # or a fast chain could keep this from the others
    while follower.position < size and (blocks := follower.poll()) is not None:
        if follower.names and not session.sent:
            session.open(follower.names, chains)
        for block in blocks:
            session.send(chain, block.values, warmup=block.warmup)


def _draws_in(path: Path) -> Array:
    polls = iter(Follower(path).poll, None)
    return np.concatenate([each.values for blocks in polls for each in blocks if not each.warmup])


def _mended_fit(runset: Any, kept: slice, keeps_warmup: bool) -> Any:
    mend_in_place(list(map(Path, runset.csv_files)), kept.start, kept.stop, warmup=keeps_warmup)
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
