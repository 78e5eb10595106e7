"""A result is reused only while all that it was made from is unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest

from data_prep.readers import sources
from pipeline.resolve import inputs
from tests.pipeline.conftest import finetune, pretrain
from tests.support import ROOT, tree_bytes


def swap(path, old, new):
    """An edit that keeps the file's size."""
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_an_export_into_the_run_does_not_finish_it(project, commands):
    commands(*pretrain("train.stop_at=2"))
    commands("export", "run", "--to", "run/model")
    early = tree_bytes("run/model")
    assert commands.json(*pretrain())["step"] == 4
    commands(*pretrain(out="unbroken"))
    assert tree_bytes("run/model") == tree_bytes("unbroken/model")
    assert tree_bytes("run/superseded/1/model") == early


@pytest.mark.parametrize(
    ("command", "file", "edit", "key"),
    [
        (pretrain(), "corpus.txt", ("Samu", "Sumu"), "data.input"),
        (pretrain(command="prepare"), "corpus.txt", ("Samu", "Sumu"), "data.input"),
        (finetune(), "labelled.jsonl", ("Samu", "Sumu"), "data.train"),
        (finetune(), "finished/model/config.json", ("0.1", "0.2"), "model.init"),
    ],
)
def test_a_changed_input_is_named(project, commands, command, file, edit, key):
    first = commands.json(*command)
    os.utime(file, (1, 1))  # as copying it does
    assert commands.json(*command) == first

    swap(file, *edit)
    before = tree_bytes("run")
    refusal = commands(*command, status=2).stderr
    assert f"{key} has changed, in {project / file}" in refusal and "another out=" in refusal
    assert tree_bytes("run") == before

    Path(file).unlink()  # the run has its own copy
    if key != "model.init":
        assert commands.json(*command) == first


def test_a_file_that_is_read_in_parts_has_not_changed(project, commands, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", Path("corpus.txt").stat().st_size // 3)
    commands(*pretrain(command="prepare"))
    assert len(json.loads(Path("run/tokens/index.json").read_text())["pieces"]) > 1
    assert "changed" not in commands(*pretrain(command="prepare")).stderr


def test_very_many_files_have_one_fingerprint(project, commands, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_FILES", 2)
    Path("many").mkdir()
    for name in "abc":
        shutil.copy("corpus.txt", f"many/{name}.txt")
    command = pretrain("data.input=many", command="prepare")
    commands(*command)
    assert len(json.loads(Path("run/.lacuna.json").read_text())["inputs"]["data.input"]) == 1
    assert "changed" not in commands(*command).stderr
    os.utime("many/b.txt", (1, 1))
    assert "data.input may have changed" in commands(*command).stderr
    Path("many/b.txt").unlink()
    assert "data.input has 2 file(s), and had 3" in commands(*command, status=2).stderr


def test_among_very_many_files_a_new_one_past_max_documents_is_no_change(
    project, commands, monkeypatch
):
    monkeypatch.setattr(inputs, "_MOST_FILES", 2)
    Path("many").mkdir()
    for name in "abc":
        shutil.copy("corpus.txt", f"many/{name}.txt")
    command = pretrain("data.input=many", "data.max_documents=40", command="prepare")
    commands(*command)
    assert len(json.loads(Path("run/.lacuna.json").read_text())["inputs"]["data.input"]) == 1
    shutil.copy("corpus.txt", "many/d.txt")
    assert "changed" not in commands(*command).stderr
    Path("many/a.txt").write_text("Another text.")
    assert "data.input has changed" in commands(*command, status=2).stderr


def test_a_run_in_training_keeps_to_its_shards_and_says_so(project, commands):
    commands(*pretrain(out="unbroken"))
    commands(*pretrain("train.stop_at=2"))
    swap("corpus.txt", "Samu", "Sumu")
    assert "data.input has changed" in commands(*pretrain()).stderr
    assert tree_bytes("run/model") == tree_bytes("unbroken/model")


def test_a_moved_project_has_not_changed(project, commands, monkeypatch):
    commands(*pretrain())
    monkeypatch.chdir(
        shutil.copytree(project, project.with_name("moved"), copy_function=shutil.copy)
    )
    assert "changed" not in commands(*pretrain()).stderr


def test_changes_are_seen_in_runs_of_the_release(project, commands):
    shutil.copytree(ROOT / "tests/formats/v2/finished-task", "finished-task")
    commands("run", "finished-task")
    swap("labelled.jsonl", "Samu", "Sumu")
    assert "data.train" in commands("run", "finished-task", status=2).stderr
    swap("corpus.txt", "Samu", "Sa")
    assert "data.input has changed" in commands("run", "finished", status=2).stderr


@pytest.mark.parametrize("override", ["data.seq_len=8", "data.input=labelled.jsonl"])
def test_the_advice_on_other_data_keeps_what_was_learnt(project, commands, override):
    assert "model.init=finished" in commands("run", "finished", override, status=2).stderr


def test_long_records_are_read_once_the_limit_is_raised(project, commands):
    texts = [*Path("corpus.txt").read_text().splitlines(), "Samu nibuto. " * 100]
    Path("long.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    words = ["data.input=long.jsonl", "data.on_error=skip", "data.max_record_chars=1000"]
    raised = [*words, "data.max_record_chars=2000"]
    assert commands.json(*pretrain(*words, command="prepare"))["documents"] == 40
    assert commands.json(*pretrain(*raised, command="prepare"))["documents"] == 41

    commands(*pretrain(*words, out="trained"))
    assert "max_record_chars" in commands(*pretrain(*raised, out="trained"), status=2).stderr
