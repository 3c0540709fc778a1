"""Where a user's runs, keys and local monitor live."""

import hashlib
import os
import socket
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

from streamdiag.model.errors import MonitorError
from streamdiag.wire.connection import is_listening, published

_LONGEST_SOCKET_PATH = 100  # bytes; Linux allows 107 and macOS 103


def _default_root() -> Path:
    if given := os.environ.get("STREAMDIAG_HOME"):
        return Path(given).expanduser().resolve()
    from platformdirs import user_state_path

    return user_state_path("streamdiag").resolve()


@dataclass(frozen=True)
class Home:
    """Hosts may share a home: they see the same runs, and each has its own local monitor."""

    root: Path = field(default_factory=_default_root)
    host: str = field(default_factory=socket.gethostname)

    @classmethod
    def in_use(cls) -> Self:
        """The user's home. If this host was renamed while its monitor ran, under the old name."""
        if not is_listening((home := cls()).socket_path):
            for info in map(published, home.root.glob("hosts/*/monitor.json")):
                if info and is_listening(info.address.removeprefix("ipc://")):
                    return cls(home.root, info.host)
        return home

    def private(self, *parts: str) -> Path:
        """A folder that only its owner can enter, made if need be."""
        folder = self.root
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for part in parts:
                folder = _private_folder(folder / part)
        except OSError as error:
            raise MonitorError(
                f"Cannot use {self.root}: {error.strerror}. "
                "Set STREAMDIAG_HOME to a folder that you can write to."
            ) from None
        return folder

    @property
    def host_folder(self) -> Path:
        return self.private("hosts", quote(self.host, safe=""))

    @property
    def host_file(self) -> Path:
        """The connection file of this host's monitor."""
        return self.host_folder / "monitor.json"

    @property
    def socket_path(self) -> Path:
        path = self.host_folder / "socket"
        if len(name := os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
            return path
        # Not TMPDIR, which differs between the jobs of one user.
        short = _private_folder(Path(f"/tmp/streamdiag-{os.getuid()}"))
        return short / hashlib.sha256(name).hexdigest()[:24]


def _private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise MonitorError(
            f"{folder} belongs to another user. Set STREAMDIAG_HOME to a short path of your own."
        )
    if stat.S_IMODE(folder.stat().st_mode) & 0o077:
        folder.chmod(0o700)
    return folder
