"""Export a run or a sampler's files, in the form that the destination's name asks for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamdiag.analysis.judgement import end_of, left_out
from streamdiag.analysis.sources import existing, load, names_a_run
from streamdiag.formats.files import without_companions
from streamdiag.formats.netcdf import write_netcdf
from streamdiag.formats.paths import check_free, staged
from streamdiag.formats.stan import mend_stan
from streamdiag.formats.tables import write_csv
from streamdiag.model.errors import InputError
from streamdiag.model.text import plural

_WRITERS = {".nc": write_netcdf, ".netcdf": write_netcdf, ".csv": write_csv}


def export(
    sources: Sequence[str],
    out: Path,
    *,
    burn_in: int | None = None,
    draws: int | str | None = None,
    force: bool = False,
    monitor: str | Path | None = None,
    **options: Any,
) -> list[str]:
    """Write draws [burn_in, draws): by default a verdict's range, or all. Says what was done."""
    paths = [] if names_a_run(sources) else existing(sources)
    write = None if out.is_dir() else _WRITERS.get(out.suffix.lower())
    if write is None:
        if (out.suffix and not out.is_dir()) or names_a_run(sources):
            raise InputError(
                f"Cannot tell what to write to {out}. End its name in .nc for NetCDF or .csv for "
                "CSV; a folder takes mended copies of Stan's own files."
            )
        files = without_companions(paths)
        if draws not in (None, "all") and not str(draws).isdecimal():
            raise InputError(f"--draws is {draws!r}. Give 'all', or a whole number of draws.")
        end = None if draws in (None, "all") else int(draws)
        copies = mend_stan(files, out, burn_in=burn_in or 0, draws=end, force=force)
        return [f"Wrote {plural(len(copies), 'mended Stan file')} to {out}."]

    check_free(out, paths, force=force)
    named = load(sources, monitor=monitor, **options)
    chain_count, length, _ = named.values.shape
    verdict, stop = named.verdict, end_of(named, draws)
    start = burn_in if burn_in is not None else verdict.burn_in if verdict and draws != "all" else 0
    if not 0 <= start < stop:
        raise InputError(
            f"Each chain has {plural(length, 'draw')}, so draws {start:,} to {stop:,} cannot be "
            "kept. Change --burn-in or --draws."
        )
    with staged(out.parent) as scratch:
        write(replace(named, values=named.values[:, start:stop]), scratch / out.name)
    done = f"Wrote draws {start:,} to {stop:,} of {plural(chain_count, 'chain')} to {out}."
    return [*named.notes, done, *left_out(named, stop)]
