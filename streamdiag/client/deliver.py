"""Delivers the draws that a sampler had to leave on disk."""

import shutil
from pathlib import Path

from pydantic import ValidationError

from streamdiag.client.locator import Locator, MonitorArgument
from streamdiag.client.outbox import saved_batches
from streamdiag.client.requests import ask
from streamdiag.model.errors import InputError
from streamdiag.wire.messages import Ack


def deliver(folder: Path, monitor: MonitorArgument = None) -> int:
    """Send them, delete their files once all are stored, and return how many draws there were."""
    if not (files := list(folder.glob("*.batches"))):
        raise InputError(f"{folder} has no unsent draws. Give the folder that close() named.")
    locator, draws = Locator(monitor), 0
    try:
        for header, payload in saved_batches(folder):
            ask(locator, header, Ack, payload)
            draws += header.chains * header.rows
    except ValidationError:
        raise InputError(f"The files in {folder} are damaged; they are left as they are.") from None
    if len(files) == len(list(folder.iterdir())):
        shutil.rmtree(folder)
    return draws
