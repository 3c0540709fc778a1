"""The connection file: where a monitor listens, and the keys that it accepts."""

import os
import socket
import tempfile
from pathlib import Path

from pydantic import Field, ValidationError

from streamdiag.model.errors import MonitorError
from streamdiag.model.record import Record, first_problem

_Z85_KEY = r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$"


class KeyPair(Record):
    public: str = Field(pattern=_Z85_KEY)
    secret: str = Field(pattern=_Z85_KEY, repr=False)


class ConnectionInfo(Record):
    address: str = Field(pattern=r"^(ipc|tcp)://.")
    host: str = ""
    pid: int = 0
    on_demand: bool = False
    release: int = 1
    server_key: str | None = Field(default=None, pattern=_Z85_KEY)
    keys: KeyPair | None = None


def read_connection(path: Path) -> ConnectionInfo:
    try:
        return ConnectionInfo.model_validate_json(path.read_bytes())
    except OSError as error:
        raise MonitorError(
            f"Cannot read the connection file {path}: {error.strerror}. It appears once "
            "`streamdiag serve` is ready; check the path, or leave it out to use your own monitor."
        ) from None
    except ValidationError as error:
        raise MonitorError(
            f"{path} is not a connection file ({first_problem(error)}). "
            "Give the monitor.json or observer.json that `streamdiag serve` wrote."
        ) from None


def published(path: Path) -> ConnectionInfo | None:
    """What a connection file says, if it is there and sound."""
    try:
        return read_connection(path)
    except MonitorError:
        return None


def only_ipv6(host: str) -> bool:
    """Whether this address or name needs ZeroMQ's IPv6 option, with which it would not use IPv4."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return ":" in host
    return all(family == socket.AF_INET6 for family, *_ in found)


def tcp_host(address: str) -> str:
    return address.removeprefix("tcp://").rpartition(":")[0]


def is_listening(path: str | Path) -> bool:
    """Whether a process of this machine accepts connections on this Unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(0.1)
        try:
            probe.connect(str(path))
        except OSError:
            return False
        return True


def write_private(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
