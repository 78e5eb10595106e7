"""The supervisor's decisions, with simulated workers and a simulated clock."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from cluster import monitor, supervisor
from cluster.errors import ClusterError, WorkerError
from cluster.monitor import Heartbeat, WorkerMonitor
from cluster.nodes import LAUNCH_S, Nodes
from cluster.settings import ClusterSettings
from cluster.supervisor import Supervisor

STEPS = 100


class Simulation:
    """A cluster of nodes with four cores each, whose workers take one step a second.

    They save only at the last step, or when they are asked to leave.
    """

    def __init__(self, timeline, node_count):
        self._timeline = timeline
        self.now, self.node_count, self.draining = 0, node_count, set()
        self.monitor = WorkerMonitor()
        self.started, self.killed, self.placed, self.requests = [], [], [], []
        self.busy, self.launching = set(), False
        self.job = Job()

    def nodes(self):
        names = [f"node{number}" for number in range(self.node_count)]
        usable = {name: {"CPU": 4} for name in names if name not in self.draining}
        return Nodes(usable, frozenset(self.draining))

    def free_resources(self):
        return {name: {"CPU": 4} for name in self.nodes().resources.keys() - self.busy}

    def request(self, bundles):
        if self.requests[-1:] != [bundles]:
            self.requests.append(bundles)
        self.requested_at = self.now

    def is_launching(self):
        return self.launching

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 5000, "the supervisor never returns"
        self._timeline.get(self.now, lambda _: None)(self)

    def start(self, function, count, resources, nodes):
        self.placed.append(Counter(nodes))
        self.started.append((count, resources["CPU"]))
        self.monitor.start_attempt(len(self.started))
        self._step, self._count = self.job.saved, count
        self.failure = self.frozen = self.stuck = self.terminated = None

    def has_ended(self):
        self.sleep(1)
        if self.failure:
            return True
        attempt = len(self.started)
        is_stalled = self.frozen is not None or self.stuck is not None
        if not is_stalled:
            self._step += 1
            self.monitor.put(attempt, ("step", self._step), is_step=True)
        answers = [
            self.monitor.heartbeat(attempt, self._heartbeat(rank))
            for rank in range(self._count)
            if rank != self.frozen
        ]
        saves = not is_stalled and (any(answers) or self._step == STEPS)
        if saves:
            self.monitor.put(attempt, ("saved", self._step))
        return saves

    def _heartbeat(self, rank):
        flags = rank != self.stuck, rank == self.terminated
        return Heartbeat(rank, f"host{rank}", 0, f"node{rank}", self._step, "in read", *flags)

    def poll(self, must_leave):
        return self.monitor.poll(must_leave)

    def kill(self, worker):
        self.killed.append(worker.rank)
        self.failure = WorkerError(f"worker {worker.rank} died")

    def error(self):
        return self.failure


class Job:
    def __init__(self):
        self.saved, self.steps, self.told, self.stop = 0, [], [], False

    @property
    def done(self):
        return self.saved == STEPS

    def begin(self, workers):
        return None

    def receive(self, event):
        kind, step = event
        if kind == "saved":
            self.saved = step
        else:
            self.steps.append(step)

    def stopping(self):
        return self.stop

    def examine(self, error):
        if isinstance(error, OSError):
            raise error

    def tell(self, kind, text):
        self.told.append((kind, text))


def sets(**changes):
    return lambda simulation: vars(simulation).update(changes)


def stop(simulation):
    simulation.job.stop = True


DEATH = sets(failure=WorkerError("worker 1 died"))
LOST_NODE = sets(failure=WorkerError("worker 1 died"), node_count=1)


@pytest.fixture
def supervise(monkeypatch):
    """Runs a job through a timeline, which maps seconds to what happens then."""

    def run(timeline, node_count=2, **keys):
        simulation = run.last = Simulation(timeline, node_count)
        monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: simulation.now))
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(sleep=simulation.sleep))
        monkeypatch.setattr(supervisor, "Autoscaler", lambda: nullcontext(simulation))
        monkeypatch.setattr(Nodes, "now", simulation.nodes)
        free = "ray._private.state.available_resources_per_node"
        monkeypatch.setattr(free, simulation.free_resources)
        settings = ClusterSettings(**{"workers": 2, "cores": 4, "address": "head:1"} | keys)
        Supervisor(simulation.job, settings, simulation).run()
        return simulation

    return run


def kinds(simulation):
    return [kind for kind, _ in simulation.job.told]


def test_failures_are_replaced_up_to_their_limit(supervise):
    timeline = {5: DEATH, 9: sets(failure=ValueError("odd\nmore"))}
    ended = supervise(timeline, max_failures=2)
    assert ended.job.done and len(ended.started) == 3
    assert "raised ValueError: odd; failure 2, with cluster.max_failures=2" in ended.job.told[1][1]
    with pytest.raises(WorkerError, match=r"failure 2, with .*max_failures=1"):
        supervise(timeline, max_failures=1)
    assert len(supervise.last.started) == 2 and "Giving up" in supervise.last.job.told[-1][1]


def test_an_error_that_new_workers_would_meet_too_ends_the_job(supervise):
    with pytest.raises(OSError, match="disk"):
        supervise({5: sets(failure=OSError("disk"))})
    assert supervise.last.job.told == []


@pytest.mark.parametrize(
    ("notice", "cause"),
    [
        (sets(terminated=1), "worker 1 got SIGTERM"),
        (sets(draining={"node1"}), "the node of worker 1, host1, is draining"),
    ],
)
def test_notice_loses_no_step_and_is_no_failure(supervise, notice, cause):
    ended = supervise({5: notice}, min_workers=1, max_failures=0)
    assert ended.job.steps == list(range(1, STEPS + 1))
    assert kinds(ended) == ["preemption"] and cause in ended.job.told[0][1]
    with pytest.raises(WorkerError, match="max_preemptions=0"):
        supervise({5: notice}, min_workers=1, max_preemptions=0)


@pytest.mark.parametrize(
    "timeline",
    [{5: sets(terminated=1), 6: DEATH}, {5: sets(failure=WorkerError("gone", "preemption"))}],
)
def test_a_worker_that_is_taken_before_it_saves_is_no_failure(supervise, timeline):
    assert kinds(supervise(timeline, max_failures=0)) == ["preemption"]


@pytest.mark.parametrize(
    ("hang", "doing"),
    [(sets(frozen=1), "its process does not respond"), (sets(stuck=1), "it is in read")],
)
def test_the_worker_that_hangs_is_killed_after_the_timeout(supervise, hang, doing):
    ended = supervise({5: hang}, hang_timeout=60)
    assert ended.job.done and ended.killed == [1]
    assert ended.now == 5 + 60 + STEPS
    assert f"worker 1 on host1 has hung for 60 s: {doing}; failure 1" in ended.job.told[0][1]


def test_the_first_step_has_two_minutes_more(supervise):
    assert supervise({1: sets(stuck=0), 125: sets(stuck=None)}, hang_timeout=10).killed == []
    assert supervise({1: sets(stuck=0), 135: sets(stuck=None)}, hang_timeout=10).killed == [0]


def test_workers_that_never_start_end_the_job(supervise):
    with pytest.raises(WorkerError, match="no worker has started in 130 s"):
        supervise({1: sets(frozen=0)}, workers=1, hang_timeout=10)


def test_it_shrinks_with_the_cluster_and_saves_before_it_grows(supervise):
    ended = supervise({5: LOST_NODE, 20: sets(node_count=3)}, min_workers=1)
    assert [count for count, _ in ended.started] == [2, 1, 2]
    assert kinds(ended) == ["failure", "resize"]
    assert ended.job.steps == [1, 2, 3, 4, *range(1, STEPS + 1)]


def test_without_min_workers_it_waits_for_the_node(supervise):
    ended = supervise({5: LOST_NODE, 2000: sets(node_count=2)})
    assert ended.job.done and [count for count, _ in ended.started] == [2, 2]
    assert ended.job.told[1:] == [("wait", "Waiting for nodes: 1 of 2 workers fit.")]


def test_workers_share_all_cores_unless_other_jobs_hold_some(supervise):
    busy = sets(failure=WorkerError("busy", "wait"))
    ended = supervise({1: busy, 2: busy}, cores=None, max_failures=0)
    assert ended.started == [(2, 4), (2, 1), (2, 1)] and kinds(ended) == ["wait"]


def test_a_cluster_that_is_too_small_is_refused_after_the_start_timeout(supervise):
    assert supervise({25: sets(node_count=2)}, node_count=1, start_timeout=30).job.done
    with pytest.raises(ClusterError, match="workers=2 needs 8 CPUs, and there are 4"):
        supervise({}, node_count=1, start_timeout=30)
    assert supervise.last.now == 30


@pytest.mark.parametrize(
    ("timeline", "keys", "saved", "seconds"),
    [
        pytest.param({}, {}, 21, 1, id="training"),
        pytest.param({5: LOST_NODE}, {}, 0, 0, id="waiting for a lost node"),
        pytest.param({}, {"node_count": 1, "start_timeout": 1000}, 0, 0, id="waiting to start"),
        pytest.param({19: sets(frozen=1)}, {}, 0, 30, id="waiting for a frozen worker"),
        pytest.param({19: sets(stuck=1), 99: sets(stuck=None)}, {}, 19, 79, id="in a long step"),
    ],
)
def test_a_stop_ends_every_wait(supervise, timeline, keys, saved, seconds):
    ended = supervise(timeline | {20: stop}, **keys)
    assert ended.job.saved == saved and ended.now <= 20 + seconds
    assert len(ended.started) <= 1


def test_a_cluster_without_nodes_is_waited_for_while_its_autoscaler_launches(supervise):
    timeline = {8: sets(launching=True), 400: sets(launching=False), 410: sets(node_count=2)}
    ended = supervise(timeline, node_count=0)
    assert ended.job.done and kinds(ended) == ["autoscale"]
    assert ended.requests == [[{"CPU": 4}] * 2] and ended.requested_at == ended.now


@pytest.mark.parametrize(
    ("later", "seconds"), [({}, 10 + LAUNCH_S), ({100: sets(launching=False)}, 129)]
)
def test_nodes_that_never_come_are_not_waited_for_without_end(supervise, later, seconds):
    with pytest.raises(ClusterError, match=f"autoscaler has not brought enough in {seconds} s"):
        supervise({5: sets(launching=True)} | later, node_count=0)


def test_the_autoscaler_is_asked_for_the_fewest_workers_first_also_after_a_loss(supervise):
    lost = sets(failure=WorkerError("worker 1 died"), node_count=0)
    timeline = {3: sets(node_count=2), 20: lost, 500: sets(node_count=3)}
    ended = supervise(timeline, node_count=0, workers=3, min_workers=2)
    assert [len(bundles) for bundles in ended.requests] == [2, 3, 2, 3]


def test_an_embedded_ray_is_asked_for_no_nodes(supervise):
    assert supervise({}, address=None).requests == []


def test_tensor_parallel_workers_share_nodes_and_resize_in_whole_groups(supervise):
    keys = {"workers": 9, "min_workers": 3, "tensor_parallel": 3, "cores": 1}
    ended = supervise({5: LOST_NODE, 20: sets(node_count=4, busy={"node1"})}, **keys)
    assert [count for count, _ in ended.started] == [6, 3, 9]  # and not 8, 4 and 9
    assert ended.placed[0] == {"node0": 3, "node1": 3}
    assert ended.placed[2] == {"node0": 3, "node2": 3, "node3": 3}
    assert ended.requests == [[{"CPU": 3}] * 3]


def test_a_row_s_workers_may_span_nodes_and_resize_in_whole_groups(supervise):
    keys = {"workers": 12, "min_workers": 3, "context_parallel": 3, "cores": 1}
    ended = supervise({5: LOST_NODE, 20: sets(node_count=4)}, **keys)
    assert [count for count, _ in ended.started] == [6, 3, 12]


def test_tensor_parallel_workers_spread_over_the_cores_and_wait_for_busy_nodes(supervise):
    timeline = {1: sets(node_count=2, busy={"node0"})}
    ended = supervise(timeline, node_count=0, workers=4, tensor_parallel=2, cores=None)
    assert (ended.started, ended.placed) == ([(4, 2)], [{"node0": 2, "node1": 2}])


def test_nodes_that_are_too_small_for_a_tensor_parallel_group_are_refused(supervise):
    with pytest.raises(ClusterError, match="tensor_parallel=2 needs 8 CPUs on one node"):
        supervise({}, tensor_parallel=2)


@pytest.mark.parametrize("key", ["workers", "min_workers"])
def test_counts_of_workers_are_multiples_of_tensor_parallel(key):
    with pytest.raises(ValueError, match=f"cluster.{key}=6 is not a multiple of cluster.tensor_p"):
        ClusterSettings(**{"workers": 8, "tensor_parallel": 4, key: 6})


def test_room_and_cores_are_counted_node_by_node():
    nodes = Nodes({"a": {"CPU": 7, "GPU": 2}, "b": {"CPU": 4, "GPU": 1}}, frozenset())
    needs = {"GPU": 1}, {"CPU": 4}, {"GPU": 1, "CPU": 5}
    assert list(map(nodes.room, needs)) == [3, 2, 1]
    assert [nodes.most_cores(workers) for workers in (1, 2, 3, 11)] == [7, 4, 3, 1]
