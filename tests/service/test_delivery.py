"""The real buffer and delivery against the monitor's bookkeeping, with no socket and no clock."""

import pickle
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from interrupting import interrupted

import streamdiag as sd
from streamdiag.client import buffer, chain
from streamdiag.client.buffer import RunRef
from streamdiag.client.delivery import Delivery
from streamdiag.monitor.chain_states import ChainStates
from streamdiag.store import outbox
from streamdiag.wire import messages as m

NAMES = ("chain", "draw")


class Files:
    """A run's chain files, in memory."""

    row_bytes = 8 * len(NAMES)

    def __init__(self):
        self.content = defaultdict(bytes)

    def length(self, chain, warmup):
        return len(self.content[chain, warmup]) // self.row_bytes

    def append(self, chain, warmup, length, rows):
        assert length == self.length(chain, warmup)
        self.content[chain, warmup] += bytes(rows)

    def read(self, chains, start, stop, warmup):
        stored = [np.frombuffer(self.content[index, warmup]) for index in chains]
        return np.array([each.reshape(-1, len(NAMES))[start:stop] for each in stored])


class World:
    """Stands in for the sender's thread, the network and the monitor's socket loop.

    Chains 0 and 1 have a handle each, and chains 2 and 3 share one, as in `Run.push`.
    """

    def __init__(self, patch):
        patch.setattr(chain, "sender", self)
        self.delivery, self.now = Delivery("run"), 0.0
        self.requests, self.replies, self.notified = deque(), deque(), deque()
        self.files, events = Files(), []
        self.journal = SimpleNamespace(events=events, add=events.extend)
        self.restart()
        run = RunRef(None, "run", NAMES, earliest_stop=8)
        self.buffers = [chain.new_buffer(run, c) for c in (range(1), range(1, 2), range(2, 4))]
        self.handles = list(map(sd.Chain, self.buffers))

    def notify(self, buffer, urgent):
        if urgent or not buffer.registered:
            self.notified.append(buffer)

    def made(self, index, warmup):
        start, warmup_start = self.handles[index]._buffer.position
        return warmup_start if warmup else start or 0

    def values(self, index, warmup, first, last):
        chains, draws = np.meshgrid(self.buffers[index].chains, range(first, last), indexing="ij")
        return np.stack([chains + (0.5 if warmup else 0.0), draws], axis=-1)

    def push(self, index, size, warmup, interrupt_at):
        handle = self.handles[index]
        warmup = warmup and not handle.count
        first = self.made(index, warmup)
        block = self.values(index, warmup, first, first + size)

        def call():
            if size == 1:
                handle._buffer.push(block.tobytes(), warmup)
            else:
                handle._buffer.extend(block, warmup)

        if interrupt_at is not None and interrupted(interrupt_at, call):
            assert first <= self.made(index, warmup) <= first + size
            return
        if interrupt_at is None:
            call()
        assert self.made(index, warmup) == first + size

    def pickle(self, index, go_on_with_copy):
        copy = pickle.loads(pickle.dumps(self.handles[index]))
        if go_on_with_copy:
            self.handles[index] = copy
            self.buffers.append(copy._buffer)

    def send(self, seconds):
        self.now += seconds
        while self.notified:
            self.delivery.take(self.notified.popleft())
        if seconds:
            self.delivery.take_all()
        if self.delivery.expired(self.now):
            self.requests.clear(), self.replies.clear()
        self.requests.extend(self.delivery.outgoing(self.now))

    def serve(self, most, drop):
        for _ in range(min(most, len(self.requests))):
            request, payload = m.decode_request(self.requests.popleft())
            if drop:
                return
            try:
                if isinstance(request, m.Push):
                    self.states.record(request, payload, self.now)
                self.replies.append(m.Ack(id=request.id))
            except m.Refusal as no:
                self.replies.append(m.Failure(id=request.id, code=no.code, message=str(no)))

    def hear(self, most, drop):
        for _ in range(min(most, len(self.replies))):
            reply = self.replies.popleft()
            if drop:
                return
            self.delivery.receive(reply, self.now)

    def restart(self):
        self.states = ChainStates(4, self.files, self.journal, self.now)

    def exchange(self):
        self.send(0.5), self.serve(999, False), self.hear(999, False)

    def settle(self):
        """With no more faults, everything gets through."""
        for _ in range(200):
            self.exchange()
            if not any(buffer.pending for buffer in self.buffers):
                return
        pytest.fail("delivery is stuck")

    def check_stored(self):
        for index, handle in enumerate(self.handles):
            for warmup in (True, False):
                stored = self.files.read(handle._buffer.chains, 0, None, warmup)
                made = self.values(index, warmup, 0, self.made(index, warmup))
                np.testing.assert_array_equal(stored, made)


HANDLES, FLAG = st.integers(0, 2), st.booleans()
PUSH = HANDLES, st.sampled_from([1, 1, 1, 2, 9, 40]), FLAG
STEPS = st.one_of(
    st.tuples(st.just("push"), *PUSH, st.none()),
    st.tuples(st.just("push"), *PUSH, st.integers(0, 40) | st.integers(0, 900)),
    st.tuples(st.just("pickle"), HANDLES, FLAG),
    st.tuples(st.just("send"), st.sampled_from([0, 0.3, 2.0])),
    st.tuples(st.sampled_from(["serve", "hear"]), st.integers(1, 9), FLAG),
    st.tuples(st.sampled_from(["restart", "exchange"])),
)


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffer, "_FULL_BYTES", 128)
        patch.setattr(buffer, "_BATCH_BYTES", 256)
        yield


@settings(max_examples=250, derandomize=True, database=None, deadline=None)
@given(st.lists(STEPS, min_size=20, max_size=60), st.sampled_from([3000, outbox.MEMORY_BYTES]))
def test_every_accepted_draw_is_stored_once_in_any_order_of_faults(steps, memory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outbox, "MEMORY_BYTES", memory)
        world = World(patch)
        try:
            for action, *arguments in steps:
                getattr(world, action)(*arguments)
            world.settle()
            world.check_stored()
            assert [handle._buffer.error() for handle in world.handles] == [None] * 3
        finally:
            buffer._buffers.difference_update(
                [ref for ref in list(buffer._buffers) if ref() in world.buffers]
            )


def test_draws_that_the_monitor_forgets_are_sent_again(monkeypatch):
    world = World(monkeypatch)
    world.push(0, 40, False, None)
    world.settle()
    world.files.content[0, False] = world.files.content[0, False][: 3 * Files.row_bytes]
    world.restart()
    world.push(0, 9, False, None)
    world.settle()
    world.check_stored()


def test_a_slow_monitor_is_sent_nothing_twice_until_it_is_very_late_and_then_ever_later(
    monkeypatch,
):
    world, sent_at = World(monkeypatch), []
    world.push(0, 9, False, None)
    while world.now < 130:
        before = list(world.requests)
        world.send(0.25)
        sent_at += [world.now for frames in world.requests if frames[1:] and frames not in before]
    assert np.diff(sent_at).round().tolist() == [8, 16, 32, 64]
    world.settle()
    world.check_stored()


def test_a_lost_batch_is_sent_again_as_soon_as_a_ping_shows_the_loss(monkeypatch):
    world = World(monkeypatch)
    world.push(0, 9, False, None)
    world.send(0.5), world.serve(1, True)
    world.settle()
    assert world.now <= 2.5


def test_chains_in_step_go_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(buffer, "_BATCH_CHAINS", 1)
    world = World(monkeypatch)
    world.push(2, 40, False, None), world.send(0.5)
    assert {m.decode_request(frames)[0].chains for frames in world.requests} == {1}
    world.settle()
    world.check_stored()


def test_a_copy_waits_for_the_warm_up_that_another_process_holds(monkeypatch):
    world = World(monkeypatch)
    world.push(0, 9, True, None)
    world.pickle(0, True)
    parents = list(world.notified)
    world.notified.clear()
    world.push(0, 9, False, None)
    world.exchange(), world.exchange()
    assert world.states.chains[0].total == 0
    childs, world.delivery, world.notified = world.delivery, Delivery("run"), deque(parents)
    world.exchange()
    world.delivery = childs
    world.settle()
    world.check_stored()


def test_a_spill_file_that_is_gone_is_reported_and_leaves_no_gap(monkeypatch, home):
    monkeypatch.setattr(outbox, "MEMORY_BYTES", 1)
    world = World(monkeypatch)
    world.push(0, 40, False, None)
    world.send(0.3)
    next(home.glob("unsent/*/later.batches")).unlink()
    world.settle()
    assert "file cannot be read" in str(world.buffers[0].error())
    np.testing.assert_array_equal(
        world.files.read([0], 0, None, False), world.values(0, False, 0, 16)
    )
