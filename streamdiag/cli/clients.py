"""Commands for samplers in other languages."""

from typing import Annotated

import typer
from typer import Option

from streamdiag.cli.options import (
    EXIT_CODES,
    TIMED_OUT,
    ContinueFrom,
    MonitorOption,
    Reading,
    Sequential,
    with_reading,
    with_rule,
)
from streamdiag.model.rule import Rule


@with_rule
@with_reading
def pipe(
    rule: Rule,
    reading: Reading,
    name: Annotated[
        str,
        Option("--name", metavar="NAME", help="The run's name; pipes that share it share a run."),
    ] = "pipe",
    names: Annotated[
        str | None,
        Option(
            metavar="NAME,NAME",
            help="The columns' names, such as mu,tau. Default: the header line.",
        ),
    ] = None,
    chains: Annotated[int, Option(min=1, metavar="N", help="How many chains the run has.")] = 1,
    chain: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Which chain this pipe carries, from 0. Default: all."),
    ] = None,
    warmup: Annotated[
        int, Option(min=0, metavar="N", help="How many first rows of a chain are warm-up.")
    ] = 0,
    start: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Rejoin the run: the index of the first draw to come."),
    ] = None,
    key: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="Share a run only with pipes given this text, such as a job id."
        ),
    ] = None,
    sequential: Sequential = False,
    continue_from: ContinueFrom = None,
    monitor: MonitorOption = None,
) -> None:
    """Read draws as rows on standard input, and print the line `stop` when there are enough.

    Exits as `wait` does, or with 124 if the verdict depends on chains that are not running.
    """
    from streamdiag.adapters.pipe import PipeOptions, run_pipe

    options = PipeOptions(name, chains, chain, rule, sequential, start, key, continue_from)
    verdict = run_pipe(options, names, warmup, monitor, **reading)
    raise typer.Exit(EXIT_CODES[verdict.status] if verdict else TIMED_OUT)


def connection(monitor: MonitorOption = None) -> None:
    """Print the path of a monitor's connection file, starting your own monitor if need be."""
    from streamdiag.client.observer import Observer

    observer = Observer(monitor)
    observer.runs()  # an answer shows that the monitor is up and has written the file
    print(observer.locator.file or observer.locator.home.host_file)
