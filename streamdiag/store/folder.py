"""A run's folder: its description, its lock, and the files that make it up."""

import fcntl
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError

from streamdiag.model.record import Record, first_problem
from streamdiag.model.spec import RunSpec
from streamdiag.wire.connection import write_private
from streamdiag.wire.messages import Refusal

FORMAT = 1
M = TypeVar("M", bound=BaseModel)


class _Versioned(Record):
    format: int


class Label(_Versioned):
    """`run.json`: small, so that listing many runs is quick."""

    name: str
    key: str
    host: str
    started: float


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self._lock: int | None = None

    @classmethod
    def create(cls, root: Path, spec: RunSpec, key: str, host: str) -> Self:
        """The folder appears whole or not at all, and nothing a client sent is in its name."""
        label = Label(format=FORMAT, name=spec.name, key=key, host=host, started=time.time())
        name = time.strftime("%Y%m%d-%H%M%S-", time.gmtime(label.started)) + secrets.token_hex(3)
        draft = root / f".new-{name}"
        draft.mkdir(mode=0o700)
        try:
            for file, record in (("spec.json", spec), ("run.json", label)):
                write_private(draft / file, record.model_dump_json().encode(), durable=True)
            draft.rename(root / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return cls(root / name)

    def label(self) -> Label:
        if (found := self._read("run.json", _Versioned).format) != FORMAT:
            raise Refusal(
                "damaged",
                f"Run {self.id} is stored in format {found}, and this streamdiag reads format "
                f"{FORMAT}. Upgrade streamdiag.",
            )
        return self._read("run.json", Label)

    def spec(self) -> RunSpec:
        return self._read("spec.json", RunSpec)

    def lock(self) -> bool:
        """Become the one monitor that judges this run, unless another is."""
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._lock = descriptor
        return True

    def unlock(self) -> None:
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            os.close(descriptor)

    def discard(self) -> Path:
        """Take the run out of sight at once, and return the folder to delete at leisure."""
        return self.path.rename(self.path.with_name(f".old-{self.id}"))

    def damage(self, what: str) -> Refusal:
        return Refusal(
            "damaged",
            f"Run {self.id} is damaged: {what}. Restore {self.path} from a backup, or delete it "
            f"with `streamdiag rm {self.id}`.",
        )

    def _read(self, file: str, model: type[M]) -> M:
        try:
            return model.model_validate_json((self.path / file).read_bytes())
        except OSError as error:
            raise self.damage(f"{file}: {error.strerror}") from None
        except ValidationError as error:
            raise self.damage(f"{file}: {first_problem(error)}") from None


def write_at(path: str | Path, offset: int, data: bytes | memoryview) -> None:
    """Writing at an offset also covers what a crash left half written there."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
    finally:
        os.close(descriptor)


def sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
