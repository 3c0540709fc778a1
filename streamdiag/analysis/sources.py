"""What commands call a SOURCE: a run's name, or a sampler's files."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamdiag.formats.arrays import from_variables
from streamdiag.formats.files import from_frame, read_files
from streamdiag.formats.netcdf import from_tree
from streamdiag.model.draws import Draws, check_axes, from_array
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing


def as_draws(source: Any, names: Iterable[str] | None = None, chains: int | None = None) -> Draws:
    """The draws in anything that `summary` takes. `chains` confirms how many chains there are."""
    if isinstance(source, Draws):
        draws = source
    elif hasattr(source, "columns") and hasattr(source, "dtypes"):
        draws = from_frame(source)
    elif hasattr(source, "posterior") or hasattr(source, "dims"):
        draws = from_tree(source)
    elif isinstance(source, Mapping):
        draws = from_variables(source, chains)
    elif hasattr(source, "load") and hasattr(source, "wait"):
        draws = source.load()
    elif paths := _paths(source):
        draws = load(paths, chains=chains)
    else:
        return from_array(source, names, chains)
    check_axes(draws.values.shape, len(draws.values) if chains is None else chains)
    if names is None:
        return draws
    return replace(draws, names=from_array(draws.values, names, len(draws.values)).names)


def _paths(source: Any) -> list[str]:
    items = source if isinstance(source, list | tuple) else [source]
    return list(map(str, items)) if items and isinstance(items[0], str | os.PathLike) else []


def load(
    sources: Sequence[str],
    *,
    format: str | None = None,
    chains: int | None = None,
    monitor: str | Path | None = None,
) -> Draws:
    """A file wins over a run of the same name."""
    if not sources:
        raise InputError("No source was given. Name a run, or a sampler's files.")
    if names_a_run(sources) and format is None:
        return _load_run(sources[0], monitor)
    paths = existing(sources)
    with reading(sum(path.stat().st_size for path in paths)) as advance:
        return read_files(paths, format, advance, chains)


def existing(sources: Sequence[str]) -> list[Path]:
    if absent := [source for source in sources if not Path(source).exists()]:
        raise InputError(f"There is no file {listing(absent)}. Check the path.")
    return list(map(Path, sources))


def names_a_run(sources: Sequence[str]) -> bool:
    path = Path(sources[0])
    return len(sources) == 1 and "/" not in sources[0] and (path.is_dir() or not path.exists())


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
