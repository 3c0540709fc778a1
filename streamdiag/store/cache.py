"""Figures kept beside a run so that looking at it is quick. All can be rebuilt from its draws."""

import contextlib
import io
import zipfile
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from streamdiag.model.draws import Array
from streamdiag.store.folder import RunFolder
from streamdiag.wire.connection import write_private

M = TypeVar("M", bound=BaseModel)


def save(folder: RunFolder, name: str, record: BaseModel) -> None:
    with contextlib.suppress(OSError):
        write_private(folder.path / f"{name}.json", record.model_dump_json().encode())


def load(folder: RunFolder, name: str, model: type[M]) -> M | None:
    try:
        return model.model_validate_json((folder.path / f"{name}.json").read_bytes())
    except (OSError, ValueError):
        return None


def save_table(folder: RunFolder, name: str, table: dict[str, Array]) -> None:
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **table)
    with contextlib.suppress(OSError):
        write_private(folder.path / f"{name}.npz", content.getvalue())


def load_table(folder: RunFolder, name: str) -> dict[str, Array] | None:
    try:
        with np.load(folder.path / f"{name}.npz", allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
