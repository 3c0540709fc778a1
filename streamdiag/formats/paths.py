"""The files that a user names. Nothing is replaced unasked, and no half-written file is left."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from streamdiag.model.errors import InputError


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Chain 2 before chain 10."""
    return sorted(labels, key=lambda label: re.sub(r"\d+", lambda n: n[0].zfill(20), label))


def check_distinct(paths: Sequence[Path]) -> None:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, and would count as two chains. Give it once.")
        seen.add(path.resolve())


def check_free(target: Path, sources: Sequence[Path], *, force: bool) -> None:
    if not target.exists():
        return
    if any(source.exists() and target.samefile(source) for source in sources):
        raise InputError(f"{target} is one of the files being read. Choose another --out.")
    if not target.is_file():
        raise InputError(f"{target} exists and is not a regular file. Choose another --out.")
    if not force:
        raise InputError(f"{target} exists. Choose another --out, or replace it with --force.")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        yield Path(scratch)
        for path in Path(scratch).iterdir():
            path.replace(folder / path.name)
