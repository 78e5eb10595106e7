from unittest import mock

import pytest

from cluster.monitor import Heartbeat, WorkerMonitor, WorkerStatus
from cluster.nodes import Nodes


def beat(rank, pulses=9, waiting=True, heard=100):
    return Heartbeat(rank, "host", 0, "node", pulses, f"in line {rank}", waiting, False, heard)


@pytest.mark.parametrize(
    ("beats", "doing"),
    [
        ([beat(0, pulses=8), beat(1, heard=41), beat(2)], "its process does not respond"),
        ([beat(0, pulses=8), beat(1, waiting=False), beat(2)], "it is in line 1"),
        ([beat(0, waiting=False), beat(1, pulses=8, waiting=False)], "it is in line 1"),
    ],
)
def test_the_worker_that_hangs_is_named_and_not_those_that_wait_for_it(beats, doing):
    news = WorkerStatus([], dict(enumerate(beats)), moved=40, now=100)
    assert news.laggard() == (beats[1], doing)


def test_a_worker_of_an_earlier_attempt_is_not_heard():
    mailbox = WorkerMonitor()
    mailbox.open(1)
    mailbox.put(0, {"step": "old"})
    mailbox.put(1, {"step": "new"})
    mailbox.beat(0, beat(0))
    news = mailbox.take(leave=False)
    assert (news.events, news.beats) == ([{"step": "new"}], {})


def test_a_first_step_is_progress_before_any_beat_says_so():
    mailbox = WorkerMonitor()
    with mock.patch("time.monotonic", return_value=1e12):
        mailbox.open(0)
        mailbox.put(0, "step", is_step=True)
        news = mailbox.take(leave=False)
    assert news.stepped and news.moved == news.now


def test_room_and_cores_are_counted_node_by_node():
    nodes = Nodes([{"CPU": 7, "GPU": 2}, {"CPU": 4, "GPU": 1}], frozenset())
    assert [nodes.room(each) for each in ({"GPU": 1}, {"CPU": 4}, {"GPU": 1, "CPU": 5})] == [
        3,
        2,
        1,
    ]
    assert [nodes.most_cores(workers) for workers in (1, 2, 3, 11)] == [7, 4, 3, 1]
