"""Profiles a few training steps with `torch.profiler`.

Run it as `python -m benchmarks.step_profile FOLDER CASE [KEY=VALUE…]`. It writes a table of the
operators to FOLDER/profile.txt, and a trace for Perfetto to FOLDER/trace.json.gz.
"""

import argparse
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import cases, machine, sides
from pipeline.recipe.schema import Recipe

_WARM_UP, _PROFILED = 3, 3
_MOST_TRACE_BYTES = 16 << 20


class _Finished(Exception):
    """Ends the training loop without the checkpoint that it would save."""


def profile(recipe: Recipe) -> torch.profiler.profile:
    """Profile the product's own loop, after the steps in which it compiles and allocates."""
    schedule = torch.profiler.schedule(wait=_WARM_UP - 1, warmup=1, active=_PROFILED, repeat=1)

    def on_step(_: object) -> None:
        profiler.step()
        if profiler.step_num == _WARM_UP + _PROFILED:
            raise _Finished

    with torch.profiler.profile(schedule=schedule) as profiler, suppress(_Finished):
        sides.run_worker(recipe, on_step)
    return profiler


def write(profiler: torch.profiler.profile, title: str, table: Path, trace: Path) -> None:
    """Write the table, and the trace unless it is too large to bring back from a GPU machine."""
    clock = "device" if machine.device().type == "cuda" else "cpu"
    rows = profiler.key_averages().table(f"self_{clock}_time_total", 60, max_name_column_width=80)
    table.write_text(f"{title}: {_PROFILED} steps\n{machine.describe()}\n{rows}")
    profiler.export_chrome_trace(str(trace))
    if trace.stat().st_size > _MOST_TRACE_BYTES:
        trace.unlink()
        raise SystemExit("The trace is over 16 MiB, so it was not kept. Profile a smaller case.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=list(cases.available()))
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    table, trace = (arguments.folder / name for name in ("profile.txt", "trace.json.gz"))
    if table.exists() or trace.exists():
        parser.error(f"{arguments.folder} already holds {table.name} or {trace.name}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with cases.prepared(arguments.case, arguments.keys) as recipe:
        write(profile(recipe), " ".join([arguments.case, *arguments.keys]), table, trace)


if __name__ == "__main__":
    main()
