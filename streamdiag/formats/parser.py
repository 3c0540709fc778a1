"""From a text file's bytes to blocks of draws."""

import codecs
import io
from pathlib import Path

from streamdiag.formats.base import Block, Reader
from streamdiag.formats.formats import READERS, recognise
from streamdiag.model.errors import InputError

CHUNK = 1 << 22


class Lines:
    """Whole lines from bytes that are cut anywhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._begun = False
        self.rest = ""

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        if not self._begun and b"\0" in data[:1024]:
            raise InputError(
                f"{self._path} is not UTF-8 text. If it is compressed, unpack it; if it is a "
                "workbook or UTF-16 text, save it as 'CSV UTF-8'."
            )
        self._begun |= bool(data)
        *lines, self.rest = (self.rest + self._decoder.decode(data, final)).split("\n")
        return lines


class Parser:
    """Bytes in, blocks out. The format is recognised from the first lines unless it is given."""

    def __init__(self, path: Path, format: str | None = None) -> None:
        self.path = path
        self.format = format
        self.reader: Reader | None = None
        self.ignored_lines = 0
        self._lines = Lines(path)
        self._waiting: list[str] = []

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.reader.names if self.reader else None

    @property
    def finished(self) -> bool:
        return self.reader is not None and self.reader.finished

    def notes(self) -> list[str]:
        return self.reader.notes() if self.reader else []

    def feed(self, data: bytes, *, ignore: bool = False, final: bool = False) -> list[Block]:
        """With `ignore`, rows in `data` are not draws, though its header still counts."""
        lines = self._waiting + self._lines.feed(data, final=final)
        if ignore:
            self.ignored_lines = len(lines) + (self.reader.lines_seen if self.reader else 0)
        if self.reader is None:
            self.format = self.format or recognise(self.path, lines, ended=final)
            if self.format is None:
                self._waiting = lines
                return []
            self.reader, self._waiting = READERS[self.format](self.path), []
        self.reader.ignored_lines = self.ignored_lines
        blocks = self.reader.feed(lines)
        return blocks + self.reader.finish(self._lines.rest) if final else blocks
