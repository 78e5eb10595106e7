from collections import Counter
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from data_prep.io import storage
from data_prep.shards import packing
from tests.support import prepare, small_recipe
from training.data.order import Rows
from training.data.split import Split


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 40))
def test_a_split_deals_each_row_once(rows, workers, most):
    split = Split.of(rows, workers, most)
    dealt = [split.positions(rows, rank) for rank in range(workers)]
    assert [position for parts in dealt for part in parts for position in part] == list(range(rows))
    assert len({len(parts) for parts in dealt}) == 1
    assert max(len(part) for parts in dealt for part in parts) <= split.size <= most


def test_each_pass_has_every_example_once_in_a_new_order(monkeypatch, tmp_path, corpus, pieces):
    monkeypatch.setattr(packing, "_MIN_SHARD_TOKENS", 5000)
    data = {"data.input": corpus, "data.max_documents": 40, "data.noised_copies": 2}
    recipe = small_recipe("bart", data | {"out": tmp_path})
    manifest = prepare(recipe, pieces)
    assert len(manifest.train[0]) > 2
    rows = Rows(str(tmp_path / "shards"), manifest, recipe.objective, 0)
    passes = [[rows.train(p * rows.per_pass + i) for i in range(rows.per_pass)] for p in range(5)]
    clean, noised = (
        [tuple(row[field].tobytes() for row in each) for each in passes]
        for field in ("original", "input")
    )
    assert len(set(clean)) == 5
    assert all(Counter(each) == Counter(clean[0]) for each in clean)
    assert len(set(noised[0]) & set(noised[1])) <= 1
    assert set(noised[0]) == set(noised[2]) == set(noised[4])


def test_a_late_row_takes_one_read(new_run):
    run = new_run("gpt2")
    with mock.patch.object(storage, "read", wraps=storage.read) as read:
        Rows(run.job.shards, run.manifest, run.job.objective, 0).train(10**12)
    assert read.call_count == 1


def test_online_noise_is_new_in_each_pass_and_a_function_of_the_position(new_run):
    run = new_run("bert", {"objective.online": True, "data.noised_copies": 4})
    assert len(run.manifest.train) == 1
    rows, again = (Rows(run.job.shards, run.manifest, run.job.objective, 0) for _ in range(2))
    noised = [rows.train(position)["input"].tobytes() for position in range(3 * rows.per_pass)]
    assert len(set(noised)) > 0.95 * len(noised)
    assert again.train(len(noised) - 1)["input"].tobytes() == noised[-1]
