"""Which worker gets which rank and GPU, and which of their errors is reported."""

from ray.exceptions import ActorDiedError, RayTaskError

from cluster import workers
from cluster.monitor import Seat


def test_a_nodes_ranks_are_consecutive_and_its_workers_see_one_anothers_gpus():
    assert workers.seats([("b", "3"), ("a", "0"), ("b", "1")]) == [
        Seat(2, 3, 2, "3", ["1", "3"]),
        Seat(0, 3, 1, "0", ["0"]),
        Seat(1, 3, 2, "1", ["1", "3"]),
    ]


def raised(error):
    return RayTaskError("run", "the worker's traceback", error).as_instanceof_cause()


def test_the_cause_is_reported_and_not_the_loss_of_a_peer():
    lost, bug, died = raised(RuntimeError("gloo")), KeyError("x"), ActorDiedError()
    assert workers._cause({0: lost, 1: raised(bug)}) is bug
    assert "the worker's traceback" in bug.__notes__[0]
    assert "worker 1 died" in str(workers._cause({0: lost, 1: died}))
    died._preempted = True
    assert workers._cause({0: lost, 1: died}).kind == "preemption"
