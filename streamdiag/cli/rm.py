"""The `rm` command: which runs its arguments mean, and their deletion."""

import re
import time
from collections.abc import Sequence
from typing import Annotated, get_args

import typer
from typer import Option

from streamdiag.cli.options import MonitorOption, seconds_in
from streamdiag.model.errors import InputError
from streamdiag.model.names import glob_regex
from streamdiag.model.status import RunOverview
from streamdiag.model.text import listing, plural, printable, size
from streamdiag.model.verdict import Status

_NOT_LIVE = (*get_args(Status), "abandoned", "damaged")  # any other run may have samplers


def rm(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN", help="Ids, names (the newest of each), or quoted globs such as 'fit-*'."
        ),
    ] = None,
    older_than: Annotated[
        str | None,
        Option(metavar="TIME", help="Only runs that ended at least this long ago, such as 7d."),
    ] = None,
    keep: Annotated[
        int | None, Option(min=0, metavar="N", help="Spare the newest N runs that are not live.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    force: Annotated[bool, Option("--force", help="Stop and delete live runs too.")] = False,
    monitor: MonitorOption = None,
) -> None:
    """Delete runs and their draws.

    With --older-than or --keep, a name means every run of that name, and no name means all runs.
    """
    from streamdiag.client.observer import Observer

    age = None if older_than is None else seconds_in("--older-than", older_than)
    is_filtered = age is not None or keep is not None
    if not (runs or is_filtered):
        raise typer.BadParameter("Name the runs to delete, or give --older-than or --keep.")
    observer = Observer(monitor)
    stored = observer.runs()
    named, matched = meant(runs or [], stored, every_of_a_name=is_filtered)
    chosen = [run for run in stored if not runs or run.id in named or run.id in matched]
    chosen = filtered(chosen, keep, None if age is None else time.time() - age, force=force)
    live = [] if force else [run for run in chosen if run.state not in _NOT_LIVE]
    # For a single named run the monitor decides, as it also deletes one that cannot get a verdict.
    if len(chosen) == 1 and chosen[0].id in named and not dry_run:
        live = []
    if refused := [run for run in live if run.id in named]:
        raise InputError(
            f"Run {refused[0].name!r} has no verdict yet, so nothing was deleted. "
            "Stop it first, or use `rm --force`."
        )
    spared, deleted, failures = {run.id for run in live}, [], []
    for run in (run for run in chosen if run.id not in spared):
        try:
            if not dry_run:  # by id: sent twice, a name would go on to mean an older run
                observer.remove(run.id, force=force)
        except InputError as error:  # it has been rejoined or deleted meanwhile
            failures.append(str(error))
            continue
        deleted.append(run)
        about = f"{run.name} ({run.id}, {size(run.bytes_on_disk)})"
        print(f"{'Would delete' if dry_run else 'Deleted'} run {printable(about)}.")
    if live:
        names = listing([run.name for run in live])
        print(f"Left {plural(len(live), 'live run')}, which only --force deletes: {names}.")
    if deleted or not failures:
        print(_total(deleted, dry_run))
    if failures:
        raise InputError("\n".join(failures))


def meant(
    arguments: Sequence[str], stored: Sequence[RunOverview], *, every_of_a_name: bool
) -> tuple[set[str], set[str]]:
    """The ids of the runs that are named one by one, and of those that are matched as a group.

    A glob is tried on names alone, or '*1' would also take every run whose id ends in 1.
    """
    ids = {run.id for run in stored}
    by_name: dict[str, list[str]] = {}
    for run in stored:
        by_name.setdefault(run.name, []).append(run.id)
    named, matched = set(), set()
    for given in arguments:
        if given in ids:
            named.add(given)
        elif given in by_name and every_of_a_name:
            matched.update(by_name[given])
        elif given in by_name:
            named.add(by_name[given][0])
        elif names := [name for name in by_name if re.match(glob_regex(given), name)]:
            matched.update(*(by_name[name] for name in names))
        else:
            choices = f" The latest are {listing([*by_name])}." if by_name else ""
            raise InputError(f"There is no run {given!r}, so nothing was deleted.{choices}")
    return named, matched


def filtered(
    runs: Sequence[RunOverview], keep: int | None, ended_before: float | None, *, force: bool
) -> list[RunOverview]:
    """The runs, newest first, that neither limit spares.

    Live and damaged runs do not count towards `keep`. Age counts from a run's end, or a week's
    run would be old on the day that it finished.
    """
    whole = [run.id for run in runs if run.state in _NOT_LIVE and run.state != "damaged"]
    kept = set(whole[: keep or 0])
    if force:  # which would delete a live run that is newer than those kept
        kept.update(run.id for run in runs[: keep or 0])
    return [
        run
        for run in runs
        if run.id not in kept
        and (ended_before is None or 0 < run.started + run.seconds < ended_before)
    ]


def _total(runs: Sequence[RunOverview], dry_run: bool) -> str:
    if not runs:
        return "Nothing to delete."
    amount = f"{size(sum(run.bytes_on_disk for run in runs))} from {plural(len(runs), 'run')}"
    return f"This would free {amount}. Nothing was deleted." if dry_run else f"Freed {amount}."
