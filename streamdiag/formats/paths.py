"""The files that a user names. Nothing is replaced unasked, and no half-written file is left."""

import bz2
import contextlib
import glob
import gzip
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from streamdiag.model.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In a zip archive: folders, absolute paths and hidden files, such as those that macOS adds.
_PASSED_OVER = re.compile(r"/$|^/|(^|/)\.(?!/)")


def uncompressed(path: Path) -> Path:
    """The name that the file would have if it were unpacked."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def members(path: Path) -> list[Path]:
    """The files in a zip archive, named as if it were their folder; any other file itself."""
    if not is_zip(path):
        return [path]
    with _unpacking(path), zipfile.ZipFile(path) as archive:
        found = in_natural_order(_named_members(path, archive))
    if not found:
        raise InputError(f"{path} holds no file. Give a sampler's output.")
    return found


def _named_members(path: Path, archive: zipfile.ZipFile) -> dict[Path, str]:
    return {path / name: name for name in archive.namelist() if not _PASSED_OVER.search(name)}


def _archive_of(path: Path) -> Path | None:
    return next(filter(is_zip, path.parents), None)


def is_file(path: Path) -> bool:
    """As `Path.is_file`, but also true of the `members` of a zip archive."""
    archive = _archive_of(path)
    return path in members(archive) if archive else path.is_file()


def read_text(path: Path) -> str:
    """The whole of a small file."""
    with opened(path) as file:
        return file.read().decode("utf-8-sig", "backslashreplace")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, unpacked if it is one of `members` or its name says that it is compressed."""
    with _unpacking(path), contextlib.ExitStack() as stack:
        if archive := _archive_of(path):
            folder = stack.enter_context(zipfile.ZipFile(archive))
            try:
                file = stack.enter_context(folder.open(_named_members(archive, folder)[path]))
            except (KeyError, RuntimeError) as error:  # a password, or a method that zipfile lacks
                raise zipfile.BadZipFile(error) from None
        else:
            file = stack.enter_context(path.open("rb"))
        if opener := _OPENERS.get(path.suffix.lower()):
            file = stack.enter_context(opener(file))
        yield file


@contextlib.contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):  # from the system, and not from a decompressor
            raise
        raise InputError(
            f"{path} cannot be unpacked ({error}). Check that it is whole and that its name has "
            "the right ending, or unpack it yourself."
        ) from None


def in_natural_order[T](labels: Iterable[T]) -> list[T]:
    """Chain 2 before chain 10."""
    return sorted(labels, key=lambda label: re.sub(r"\d+", lambda n: n[0].zfill(20), str(label)))


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.escape(str(path)) != str(path)


def matches(pattern: Path) -> list[Path]:
    found = map(Path, glob.glob(str(pattern.expanduser())))  # noqa: PTH207
    return in_natural_order(filter(Path.is_file, found))


def check_distinct(paths: Sequence[Path]) -> None:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, and would count as two chains. Give it once.")
        seen.add(path.resolve())


def check_free(target: Path, sources: Sequence[Path], *, force: bool) -> None:
    """Refuse to write over one of the `sources`, or without `force` over any file."""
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
