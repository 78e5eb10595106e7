"""A causal teacher's stored logits, beside the teacher itself."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from data_prep.errors import InputError
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import Shard
from pipeline.resolve import budget, defaults, jobs
from pipeline.resolve.architecture import with_shape
from pipeline.resolve.choices import Facts
from pipeline.run.folder import RunFolder
from tests.support import words
from tests.training.commands import column
from training.data.logits import StoredLogits, write_part
from training.data.order import MixedRows, Place, Rows
from training.job.train_job import Mix
from training.kernels import top_logits, vocabulary
from training.kernels.vocabulary import Logits

SHAPE = {"model.hidden": 32, "model.heads": 4, "model.kv_heads": 2}
SHARD = Shard("train-000-000000.tar", 150, 64, 0, 0, "ab" * 32)


def parts(result):
    return {path.name: path.stat() for path in Path(result["out"], "logits").glob("*.logits")}


def measured(result, name):
    return list(filter(None, column(result, name)))


def stored_rows(result):
    masks = (Path(name).stem.rpartition("-")[2] for name in parts(result))
    return sum(int(mask, 16).bit_count() for mask in masks)


@pytest.mark.parametrize(("pieces", "temperature"), [(20, 1), (600, 1), (600, 2), (70_000, 2)])
def test_the_loss_and_its_gradient_are_the_whole_vocabulary_s_on_average(pieces, temperature):
    torch.manual_seed(0)
    draws, teacher, table = 50, 3 * torch.randn(1, pieces), torch.randn(pieces, 4)
    state = torch.randn(1, 4, requires_grad=True)
    log_p, log_q = ((each / temperature).log_softmax(1) for each in (state @ table.T, teacher))
    exact = temperature**2 * F.kl_div(log_p, log_q, reduction="sum", log_target=True)

    stored = top_logits.packed(teacher.expand(draws, -1), temperature, torch.arange(draws) / draws)
    top, student = top_logits.unpacked(stored, pieces), Logits(state.expand(draws, -1), table, None)
    scales = torch.tensor([1.0, 0])
    soft, _ = vocabulary.distillation(student, top, torch.zeros(0).long(), temperature, scales)
    assert soft.item() / draws == approx(exact.item(), rel=0.05 if pieces > 600 else 0.005)
    ours, theirs = (torch.autograd.grad(each, state)[0] for each in (soft / draws, exact))
    assert (ours - theirs).norm() < (0.1 if pieces > 600 else 0.01) * theirs.norm()


def test_a_sure_teacher_gives_its_one_piece_all_the_weight():
    logits = torch.full((1, 600), -1e4).index_fill(1, torch.tensor([599]), 0)
    top = top_logits.unpacked(top_logits.packed(logits, 1, torch.zeros(1)), 600)
    assert top.weights[top.ids == 599].sum().item() == approx(1)


@pytest.mark.parametrize("positions", [range(3, 70), range(140, 400), range(1000, 5000)])
@pytest.mark.parametrize("mix", [None, Mix([3, 1], 0.8)])
def test_the_blocks_of_some_positions_hold_just_their_rows(positions, mix):
    shards = [SHARD, Shard("train-000-000001.tar", 90, 64, 0, 0, "cd" * 32)]
    counts = {"splits": {"train": {"rows": 240}}, "parts": {"train": {"a": 150, "b": 90}}}
    unused = dict.fromkeys(("documents", "tokens", "holdout", "sources", "seq_len", "vocabulary"))
    stored = "", Manifest(train=[shards], valid=[], **counts, **unused), None, 1, 0
    rows = MixedRows(mix, *stored) if mix else Rows(*stored)
    found = {(shard, block, row) for shard, block, some in rows.blocks(positions) for row in some}
    assert found == {rows.train_place(position)[:3] for position in positions}


def test_parts_are_read_by_row_and_damage_is_named(tmp_path):
    rows = {row: np.arange(row * top_logits.WORDS, dtype=np.int32) - 9 for row in (0, 2, 5, 63)}
    places = [Place(SHARD, 1, row, (0, 0)) for row in (63, 0, 5, 2)]
    for folder in (f"memory://{tmp_path}", str(tmp_path)):
        write_part(folder, SHARD, 1, {row: rows[row] for row in (5, 0)})
        write_part(folder, SHARD, 1, {row: rows[row] for row in (2, 63)})
        stored = StoredLogits(folder)
        assert stored.lacking(SHARD, 1, range(6)) == [1, 3, 4]
        assert (stored.rows_of([SHARD]), stored.rows_of([])) == (4, 0)
        for place, found in zip(places, stored.read(places), strict=True):
            assert np.array_equal(found, rows[place.row])
    [file] = tmp_path.glob("*-21.logits")
    for content in (file.read_bytes()[:-1] + b"x", file.read_bytes()[:-4], b"", b"\xff" * 99):
        file.write_bytes(content)
        with pytest.raises(InputError, match=f"{file.name} are damaged"):
            list(StoredLogits(str(tmp_path)).read(places))


def test_a_student_learns_as_from_the_teacher_itself_on_any_split(commands, text):
    teacher = commands.model("llama", **SHAPE)
    keys = text | {"train.steps": 4, "data.mask_documents": True}
    keys |= {"train.phases": [{"from_step": 4, "seq_len": 24}], "train.eval_every": 3}
    live = commands.distill(teacher, keys | {"distill.stored_logits": False})
    alone = commands.distill(teacher, keys)
    assert not parts(live) and stored_rows(alone) == 4 * 5 + 2 * 4
    assert sum(file.st_size for file in parts(alone).values()) < 300 * (19 * 32 + 9 * 24)
    assert column(alone, "batch") == column(live, "batch")
    for name, error in {"soft_loss": 0.05, "grad_norm": 0.05, "valid_hard_loss": 0.001}.items():
        assert measured(alone, name) == approx(measured(live, name), rel=error)

    keys |= {"out": commands.path(), "cluster.workers": 2}
    first = commands.distill(teacher, keys | {"train.stop_at": 1, "cluster.tensor_parallel": 2})
    assert stored_rows(first) == 5 + 4
    before = parts(first)
    commands.distill(teacher, keys | {"train.stop_at": 2})
    split = commands.distill(teacher, keys | {"cluster.context_parallel": 2})
    assert all(parts(split)[name].st_ino == file.st_ino for name, file in before.items())
    assert stored_rows(split) == stored_rows(alone)
    for name in ("loss", "grad_norm", "valid_loss"):
        assert measured(split, name) == approx(measured(alone, name), rel=1e-3)


def test_later_students_and_branches_compute_only_what_they_lack(commands, text):
    teacher = commands.model("gpt2")
    first = commands.distill(teacher, text | {"train.steps": 2, "train.checkpoint_every": 1})
    keys = text | {"data.prepared": first["out"], "train.steps": 3, "model.hidden": 20}
    later = commands.distill(teacher, keys)
    branch = ["resume.step=1", "train.steps=3", f"out={commands.path()}"]
    for result in (later, commands.json("run", first["out"], *branch)):
        assert all(parts(result)[name].st_ino == each.st_ino for name, each in parts(first).items())
        assert stored_rows(result) == stored_rows(first) + 5

    keys["train.steps"] = 1
    for other in ({"teacher": commands.model("gpt2", rough=False)}, {"distill.temperature": 3}):
        own = parts(commands.distill(teacher, keys | other))
        assert not {e.st_ino for e in own.values()} & {e.st_ino for e in parts(first).values()}

    state = Path(first["out"], ".lacuna.json")  # as a release without that key has stored it
    state.write_text(state.read_text().replace("  stored_logits: true\\n", ""))
    assert not RunFolder.at(first["out"]).recipe().stores_logits


def leaving(context, device, job):
    from training.worker.logits import store_logits

    with mock.patch.object(context, "must_leave", return_value=bool(context.rank)):
        return store_logits(job, context, device)


def test_workers_that_must_leave_keep_their_parts(commands, text, pool):
    keys = text | {"data.seq_len": 8, "train.steps": 40, "train.stop_at": 1}
    result = commands.distill(commands.model("gpt2"), keys)
    run = RunFolder.at(result["out"])
    job = jobs.train_job(run.recipe().changed("train", stop_at=None), run, run.manifest)
    for rows in (128, 200):
        assert pool(2).call(leaving, job) == [False, False]
        assert stored_rows(result) == rows + 4
    assert pool(2).call(leaving, job) == [True, True]


@pytest.mark.parametrize(("rows", "taught"), [(10**6, 0), (10**6, 500), (400, 0), (400, 400)])
def test_a_budget_pays_for_the_logits_that_are_missing(commands, rows, taught):
    keys = {"teacher": commands.model("gpt2"), "out": commands.path(), "data.seq_len": 32}
    recipe = defaults.load("distill-tiny", words(keys | {"train.budget": "2e10"}))
    recipe = with_shape(recipe, RunFolder.at(recipe.out))
    chosen = budget.for_training(recipe, Facts(rows, taught=taught), budget.Pace()).recipe
    computed = min(rows, chosen.train.steps * chosen.train.batch_size) - taught
    teaching = 32 * computed * recipe.imported_teacher.flops(32, 1) / 3
    assert budget.flops(chosen) + teaching == approx(2e10, rel=0.01)
    assert taught or budget.teaching_flops(chosen, rows) == approx(teaching)
