"""The watchdog reads the stack of a thread that runs on, which must come to no harm."""

import gc
import sys
import threading
import time
import traceback
import weakref

import pytest

import rankwise
from rankwise.diagnostics import frames, stacks
from rankwise.health.probe import Probe


def descend(depth):
    return descend_with_more_locals(depth - 1) if depth else time.sleep(0)


def descend_with_more_locals(depth, one=1, two=2.0, three="3"):
    return descend(depth)


def look_while_collections_release_the_gil(strategy, threshold):
    probe, statuses, job = Probe(1), [], {"launch": 1, "working": True, "finished": False}
    watcher = threading.Thread(target=lambda: statuses.extend(probe.look(longest_step=1, **job) for _ in range(200)))
    gc.callbacks.append(lambda *_: threading.current_thread() is watcher and time.sleep(1e-4))  # as a finalizer may
    gc.freeze()
    gc.set_threshold(threshold)
    watcher.start()
    rounds = 0
    while watcher.is_alive():
        rounds += 1
        (descend if rounds % 2 else descend_with_more_locals)(rounds % 17)
    return [status.line for status in statuses]


@pytest.mark.parametrize("threshold", [1, 5, 20])
def test_a_rank_survives_collections_on_the_thread_that_watches_it(threshold):
    job = rankwise.connect(strategy="ddp", accelerator="cpu", devices=1, launcher="spawn")
    lines = job.launch(look_while_collections_release_the_gil, threshold)
    assert len(lines) == 200
    assert all(line.startswith(__file__) for line in lines)


@pytest.fixture
def parked():
    """A thread that waits with a local variable, a weak reference to that, and a function that ends the thread."""
    arrived, gate, references = threading.Lock(), threading.Lock(), []

    def wait():
        local = set()
        references.append(weakref.ref(local))
        arrived.release() or gate.acquire()

    def finish():
        if thread.is_alive():
            gate.release()
            thread.join()

    arrived.acquire()
    gate.acquire()
    thread = threading.Thread(target=wait)
    thread.start()
    arrived.acquire()
    yield thread, references[0], finish
    finish()


def test_the_copy_reads_as_the_standard_library_prints_the_stack(parked):
    thread, _, _ = parked
    expected = "".join(traceback.format_stack(sys._current_frames()[thread.ident])).rstrip()
    assert stacks.format_frames(frames.of_thread(thread.ident)) == expected


def test_the_copy_keeps_no_local_variable_alive(parked):
    thread, local, finish = parked
    copy = frames.of_thread(thread.ident)
    finish()
    assert local() is None
    assert (copy[0].module, copy[0].code.co_name) == (__name__, "wait")


def test_a_thread_that_has_ended_has_no_stack():
    assert frames.of_thread(0) == []


def test_the_watched_thread_keeps_control_of_the_collector():
    watched, done, surprises = threading.get_ident(), threading.Event(), 0

    def watch():
        for _ in range(20_000):
            frames.of_thread(watched)
        done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threading.Thread(target=watch, daemon=True).start()
    try:
        while not done.is_set():
            for switch, wanted in ((gc.disable, False), (gc.enable, True)):
                switch()
                time.sleep(0)
                surprises += gc.isenabled() != wanted
    finally:
        sys.setswitchinterval(interval)
        gc.enable()
    assert surprises == 0


def test_the_collector_is_back_on_after_a_failed_look(monkeypatch):
    def refuse():
        raise RuntimeError("as an audit hook may")

    monkeypatch.setattr(sys, "_current_frames", refuse)
    with pytest.raises(RuntimeError, match="audit hook"):
        frames.of_thread(threading.get_ident())
    assert gc.isenabled()
