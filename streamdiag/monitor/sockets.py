"""The monitor's sockets: a local one guarded by file permissions, and a bound one by CURVE keys."""

import contextlib
import socket
import threading
from pathlib import Path
from typing import NamedTuple, Self

import zmq
from pydantic import ValidationError
from zmq.utils import z85

from streamdiag.model.errors import InputError, MonitorError
from streamdiag.model.record import LARGEST_FRAME, Record
from streamdiag.wire.connection import KeyPair, only_ipv6, tcp_host, write_private
from streamdiag.wire.messages import Leave, Reply, encode

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

_QUEUED_FROM_PEER = 32  # messages; a full queue makes the peer keep the rest
_QUEUED_FOR_PEER = 512  # messages; past this, replies to a peer that does not read are dropped
_ANY_HOST = ("*", "0.0.0.0", "[::]")


class MonitorKeys(Record):
    server: KeyPair
    writer: KeyPair
    observer: KeyPair

    @classmethod
    def kept_in(cls, folder: Path) -> Self:
        """Made once, so that connection files outlive a restart."""
        path = folder / "keys.json"
        if not path.exists():
            pairs = {role: map(bytes.decode, zmq.curve_keypair()) for role in cls.model_fields}
            keys = cls(**{role: KeyPair(public=a, secret=b) for role, (a, b) in pairs.items()})
            keys.save(folder)
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise MonitorError(f"{path} is damaged. Delete it to make new keys.") from None

    def save(self, folder: Path) -> None:
        write_private(folder / "keys.json", self.model_dump_json().encode(), durable=True)


class Listener:
    def __init__(
        self,
        context: Context,
        address: str,
        keys: MonitorKeys | None = None,
        advertise: str | None = None,
    ) -> None:
        self._advertise = advertise and advertise.strip("[]")
        self._keyed = keys is not None
        self.socket = context.socket(zmq.ROUTER)
        self.socket.linger = 200
        self.socket.maxmsgsize = LARGEST_FRAME
        self.socket.rcvhwm, self.socket.sndhwm = _QUEUED_FROM_PEER, _QUEUED_FOR_PEER
        self.socket.backlog = 4096
        self.socket.router_mandatory = True  # a send to a peer that has gone says so
        self.socket.router_handover = True  # a sampler's new socket takes over its routing id
        if keys:
            _authenticate(context, keys)
            self.socket.curve_secretkey = keys.server.secret.encode()
            self.socket.curve_server = True
            self.socket.zap_domain = b"streamdiag"
            self.socket.tcp_keepalive, self.socket.tcp_keepalive_idle = 1, 60
            address = self._numeric(address)
            self.socket.ipv6 = "[" in address
        self.bind(address)

    def bind(self, address: str) -> None:
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            remedy = (
                "Give an address of this machine and a free port, such as tcp://0.0.0.0:5557."
                if self._keyed
                else "Its file system may lack Unix sockets. Set STREAMDIAG_HOME to a local folder."
            )
            cause = zmq.strerror(error.errno or 0)
            raise InputError(f"Cannot listen on {address}: {cause}. {remedy}") from None

    def address(self) -> str:
        """The address that clients should connect to."""
        bound = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        if not bound.startswith("tcp://"):
            return bound
        host = self._advertise or tcp_host(bound)
        host = socket.gethostname() if host in _ANY_HOST else host.strip("[]")
        return f"tcp://{f'[{host}]' if ':' in host else host}:{bound.rpartition(':')[2]}"

    def _numeric(self, address: str) -> str:
        """ZeroMQ binds to no host name, and its "all addresses" would leave out an IPv6 one."""
        host, port = tcp_host(address), address.rpartition(":")[2]
        if host in _ANY_HOST:
            host = "[::]" if only_ipv6(self._advertise or socket.gethostname()) else host
        elif only_ipv6(host) and ":" not in host:
            host = f"[{socket.getaddrinfo(host, None)[0][4][0]}]"
        elif ":" not in host:
            with contextlib.suppress(OSError, UnicodeError):  # it may name an interface
                host = socket.gethostbyname(host)
        return f"tcp://{host}:{port}" if tcp_host(address) else address

    def receive(self) -> tuple[Peer, list[memoryview], bool] | None:
        """A peer, its frames and whether it may write; None if nothing has come."""
        try:
            identity = self.socket.recv(zmq.NOBLOCK)
        except zmq.Again:
            return None
        frames = [self.socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        may_write = not self._keyed or frames[0].get("User-Id") == "writer"
        return Peer(self, identity), [frame.buffer for frame in frames], may_write


class Peer(NamedTuple):
    listener: Listener
    identity: bytes

    @property
    def is_named(self) -> bool:
        """Whether the client chose its routing id. Those that ZeroMQ makes up begin with zero."""
        return not self.identity.startswith(b"\0")

    def send(self, reply: Reply | bytes, *payload: memoryview) -> bool:
        """Never waits. Returns whether the peer is still connected."""
        header = reply if isinstance(reply, bytes) else encode(reply)
        frames: list[bytes | memoryview] = [self.identity, header, *payload]
        try:
            self.listener.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True


def ask_to_leave(address: str) -> None:
    """Ask over its socket: a process id in a file may by now be another program's."""
    with Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 100
        dealer.connect(address)
        dealer.send(encode(Leave()))


def _authenticate(context: Context, keys: MonitorKeys) -> None:
    """Answer ZeroMQ's authentication requests (RFC 27); without this it admits any key."""
    roles = {
        z85.decode(keys.writer.public.encode()): b"writer",
        z85.decode(keys.observer.public.encode()): b"observer",
    }
    handler = context.socket(zmq.REP)
    handler.bind("inproc://zeromq.zap.01")

    def answer() -> None:
        with handler, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, *_, credential = handler.recv_multipart()
                role = roles.get(credential, b"")
                handler.send_multipart(
                    [version, request, b"200" if role else b"400", b"", role, b""]
                )

    threading.Thread(target=answer, daemon=True).start()
