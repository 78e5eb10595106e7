"""Asks Ray's autoscaler for nodes."""

import json
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Protocol

import ray

_RENEW_S, _EXPIRE_S = 20, 180
_ANSWER_S = 30


class Autoscaler(Protocol):
    def request(self, bundles: list[dict[str, int]]) -> None:
        """Ask for a cluster that fits these bundles. Repeat this for as long as it holds."""

    def is_launching(self) -> bool:
        """Whether nodes are on their way."""


class RayAutoscaler:
    """One command's request to the autoscaler of the cluster that it is connected to.

    Ray keeps a single request for a whole cluster, for good. So this one goes through the
    coordinator of Ray Train and Ray Data, which adds up those of all jobs and lets them expire.
    """

    def __init__(self) -> None:
        self._id = f"lacuna-{uuid.uuid4().hex}"
        self._bundles: list[dict[str, int]] = []
        self._sent_at = -math.inf

    @cached_property
    def _coordinator(self) -> Any:
        from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

        return get_or_create_autoscaling_coordinator()

    def request(self, bundles: list[dict[str, int]]) -> None:
        if bundles == self._bundles and time.monotonic() - self._sent_at < _RENEW_S:
            return
        is_first = not self._bundles
        self._bundles, self._sent_at = bundles, time.monotonic()
        sent = self._coordinator.request_resources.remote(self._id, bundles, _EXPIRE_S)
        if is_first:  # the coordinator may have to start, which is not the autoscaler's delay
            ray.wait([sent], timeout=_ANSWER_S)

    def withdraw(self) -> None:
        if self._bundles:
            with suppress(ray.exceptions.RayError):  # then the request expires
                ray.get(self._coordinator.cancel_request.remote(self._id), timeout=5)

    def is_launching(self) -> bool:
        from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
        from ray.autoscaler.v2.sdk import get_cluster_status
        from ray.autoscaler.v2.utils import is_autoscaler_v2
        from ray.experimental.internal_kv import _internal_kv_get

        if is_autoscaler_v2():
            status = get_cluster_status(ray.get_runtime_context().gcs_address)
            return bool(status.pending_launches or status.pending_nodes)
        stored = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
        report = stored.get("autoscaler_report", {})
        return bool(report.get("pending_launches") or report.get("pending_nodes"))


@contextmanager
def ray_autoscaler() -> Iterator[Autoscaler]:
    """Yield the cluster's autoscaler, and withdraw the request to it at the end."""
    autoscaler = RayAutoscaler()
    try:
        yield autoscaler
    finally:
        autoscaler.withdraw()
