"""The report's part on how evenly a mixture uses its experts."""

from pipeline.report.charts import Chart, Curve, Line
from pipeline.run.folder import RunFolder
from training.model.architecture import Architecture
from training.trackers.base import Record, numbers_in
from training.trackers.metrics import last_record


def keys(arch: Architecture | None) -> list[str]:
    """Those of its curves: the dead experts, and then each layer's load."""
    if not (arch and arch.experts):
        return []
    return ["dead_experts", *(f"expert_load/{layer}" for layer in range(arch.decoder_layers))]


def with_each_load(record: Record) -> Record:
    return record | numbers_in(record) if "expert_load" in record else record


def charts(curves: dict[str, Curve], keys: list[str]) -> list[Chart]:
    dead = [Line("All layers", curves[key].points) for key in keys[:1]]
    loads = [Line(f"Layer {n}", curves[key].points, n) for n, key in enumerate(keys[1:])]
    return [Chart("Each layer's load", loads), Chart("Dead experts", dead)]


def layers(run: RunFolder) -> tuple[int, list[tuple[float, int, list[int]]]] | None:
    """The last step that has them, and each layer's load, dead experts and experts' tokens."""
    if not (last := last_record(run.metrics, having="expert_tokens")):
        return None
    pairs = zip(last["expert_load"], last["expert_tokens"], strict=True)
    return last["step"], [(load, tokens.count(0), tokens) for load, tokens in pairs]
