"""The speed benchmark does the work that docs/performance.md describes."""

import pytest

from benchmarks.cases import _CPU_CASES
from pipeline.resolve.defaults import load


@pytest.mark.parametrize("case", _CPU_CASES)
def test_a_step_has_2048_tokens(case, tmp_path):
    name, *keys = _CPU_CASES[case]
    recipe = load(name, [*keys, f"out={tmp_path}"])
    assert recipe.data.seq_len * recipe.train.batch_size == 2048
