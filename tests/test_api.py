import numpy as np
import pytest

import lacuna


def test_wrong_input_raises_with_its_cause(tmp_path):
    with pytest.raises(lacuna.InputError, match=r"ação 🙂.* does not exist"):
        lacuna.run("gpt2-tiny", {"data.input": [tmp_path / "ação 🙂"], "seed": np.int64(3)})
