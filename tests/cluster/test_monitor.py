import time

import pytest

from cluster.monitor import Heartbeat, WorkerMonitor, WorkerStatus, heartbeat_s


def heartbeat(rank, progress=9, in_collective=True, received_at=100):
    return Heartbeat(rank, "host", 0, "node", progress, "", in_collective, False, received_at)


@pytest.mark.parametrize(
    ("workers", "is_frozen"),
    [
        ([heartbeat(0, progress=8), heartbeat(1, received_at=41), heartbeat(2)], True),
        ([heartbeat(0, progress=8), heartbeat(1, in_collective=False), heartbeat(2)], False),
        ([heartbeat(0, in_collective=False), heartbeat(1, 8, in_collective=False)], False),
    ],
)
def test_the_worker_that_hangs_is_named_and_not_those_that_wait_for_it(workers, is_frozen):
    status = WorkerStatus([], dict(enumerate(workers)), progressed_at=40, now=100)
    assert status.straggler() == workers[1]
    assert status.is_frozen(workers[1]) == is_frozen


def test_events_come_once_and_only_from_the_newest_attempt():
    monitor = WorkerMonitor()
    monitor.start_attempt(1)
    monitor.put(0, "old")
    monitor.put(1, "new")
    monitor.heartbeat(0, heartbeat(0))
    status = monitor.poll(must_leave=False)
    assert (status.events, status.heartbeats) == (["new"], {})
    assert monitor.poll(must_leave=False).events == []


def test_a_first_step_is_progress_before_any_heartbeat_says_so(monkeypatch):
    monitor = WorkerMonitor()
    monitor.start_attempt(0)
    monkeypatch.setattr(time, "monotonic", lambda: 1e12)
    monitor.put(0, "step", is_step=True)
    status = monitor.poll(must_leave=False)
    assert status.has_stepped and status.stalled_s == 0


def test_broadcasts_keep_their_order_and_stay_within_their_attempt():
    monitor = WorkerMonitor()
    monitor.start_attempt(0)
    monitor.broadcast(0, "old")
    monitor.start_attempt(1)
    for attempt, value in ((0, "late"), (1, None), (1, "second")):
        monitor.broadcast(attempt, value)
    assert [monitor.broadcasts(1, first) for first in range(3)] == [
        [None, "second"],
        ["second"],
        [],
    ]
    assert monitor.broadcasts(0, 0) == []


def test_many_workers_send_heartbeats_less_often_and_are_not_taken_for_frozen():
    assert [workers / heartbeat_s(workers) for workers in (2, 1000, 8000)] == [2, 250, 250]
    workers = {rank: heartbeat(rank, received_at=96) for rank in range(1000)}
    status = WorkerStatus([], workers, progressed_at=99, now=100)
    assert not status.is_frozen(workers[0]) and status.is_frozen(heartbeat(0, received_at=80))
