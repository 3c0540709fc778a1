"""What commands call a SOURCE: a run's name, or a sampler's files."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamdiag.formats.arrays import by_walker, from_variables, in_ensembles
from streamdiag.formats.files import from_frame, read_files
from streamdiag.formats.netcdf import from_tree
from streamdiag.formats.options import ReadOptions, as_keywords
from streamdiag.formats.paths import is_pattern, is_zip, matches, uncompressed
from streamdiag.model.draws import Draws, as_numbers, check_axes, from_array
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing, plural


def as_draws(
    source: Any, names: Iterable[str] | None = None, chains: int | None = None, **options: Any
) -> Draws:
    """The draws in anything that `summary` takes, read with these `ReadOptions`."""
    draws = advised_in_keywords(lambda: _read(source, ReadOptions(chains=chains, **options)))
    if not draws.groups or chains != len(set(draws.groups)):  # or it counts the ensembles
        check_axes(draws.values.shape, len(draws.values) if chains is None else chains)
    if isinstance(source, Draws):  # whoever read it has chosen the words of its notes
        draws = replace(draws, notes=source.notes)
    if names is None:
        return draws
    return replace(draws, names=from_array(draws.values, names, len(draws.values)).names)


def advised_in_keywords(read: Callable[[], Draws]) -> Draws:
    """What `read` gives, with arguments of Python or R in place of flags in errors and notes."""
    try:
        draws = read()
    except InputError as error:
        error.args = (as_keywords(str(error)),)
        raise
    return replace(draws, notes=tuple(map(as_keywords, draws.notes)))


def _read(source: Any, options: ReadOptions) -> Draws:
    if hasattr(source, "columns") and hasattr(source, "dtypes"):
        return _with_ensembles_noted(from_frame(source, **vars(options)))
    if paths := _paths(source):
        return load(paths, **vars(options))
    options.refuse_all_but("draws that are no table", "walkers")
    if isinstance(source, Draws):
        draws = source
    elif hasattr(source, "posterior") or hasattr(source, "dims"):
        draws = from_tree(source)
    elif isinstance(source, Mapping):
        draws = from_variables(source, options.chains)
    elif hasattr(source, "load") and hasattr(source, "wait"):
        draws = source.load()
    elif options.walkers and options.walkers > 1:
        values = by_walker(as_numbers(source, "Draws"), options.walkers)
        draws = from_array(values, chains=len(values))
    else:
        draws = from_array(source, None, options.chains)
    return in_ensembles(draws, options.walkers)


def _paths(source: Any) -> list[str]:
    items = source if isinstance(source, list | tuple) else [source]
    return list(map(str, items)) if items and isinstance(items[0], str | os.PathLike) else []


def load(sources: Sequence[str], *, monitor: str | Path | None = None, **options: Any) -> Draws:
    """Files are read with these `ReadOptions`. A file wins over a run of the same name."""
    if not sources:
        raise InputError("No source was given. Name a run, or a sampler's files.")
    if names_a_run(sources) and not options.get("format"):
        draws = _load_run(sources[0], monitor)
        ReadOptions(**options).refuse_all_but("a stored run")
        return draws
    paths = existing(sources)
    is_packed = any(is_zip(path) or uncompressed(path) != path for path in paths)
    with reading(0 if is_packed else sum(path.stat().st_size for path in paths)) as advance:
        return _with_ensembles_noted(read_files(paths, advance, **options))


def _with_ensembles_noted(draws: Draws) -> Draws:
    if not draws.groups:
        return draws
    ensembles = plural(len(set(draws.groups)), "ensemble")
    note = f"The chains are the walkers of {ensembles}, and are judged as depending on each other."
    return replace(draws, notes=(*draws.notes, note))


def existing(sources: Sequence[str]) -> list[Path]:
    """The files that these names and globs stand for."""
    found = [matches(path) if is_pattern(path) else [path] for path in map(Path, sources)]
    pairs = zip(sources, found, strict=True)
    if absent := [source for source, paths in pairs if not (paths and paths[0].exists())]:
        raise InputError(f"There is no file {listing(absent)}. Check the path.")
    return [path for paths in found for path in paths]


def names_a_run(sources: Sequence[str]) -> bool:
    path = Path(sources[0])
    is_file = not path.is_dir() and (path.exists() or bool(matches(path)))
    return len(sources) == 1 and "/" not in sources[0] and not is_file


def _load_run(name: str, monitor: str | Path | None) -> Draws:
    from streamdiag.client.run import open as open_run

    try:
        return open_run(name, monitor=monitor).load()
    except InputError as error:
        raise InputError(f"There is no file {name!r} here. {error}") from None


@contextlib.contextmanager
def reading(total: int) -> Iterator[Callable[[int], None]]:
    """Count bytes on a progress bar, which a terminal shows once the read has proved long."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("Reading", total=total or None)
    due = time.monotonic() + 0.5

    def advance(count: int) -> None:
        bar.advance(task, count)
        if time.monotonic() > due:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
