"""The cores and memory that this process may use, within its container's limits."""

import os
from pathlib import Path

import psutil


def _limit(*files: str) -> list[int]:
    """The numbers in these cgroup files; none if they are absent or say "no limit"."""
    paths = [Path("/sys/fs/cgroup", name) for name in files]
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        count = min(count or 1, -(-quota[0] // quota[1]))
    return count or 1


def memory() -> int:
    limit = _limit("memory.max") or _limit("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])
