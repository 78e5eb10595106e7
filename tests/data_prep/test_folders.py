"""Which files a folder or glob gives."""

import fsspec
import pytest

from data_prep.errors import InputError
from data_prep.readers.sources import expand, find_files
from data_prep.settings import DataSettings
from data_prep.shards.manifest import Manifest
from tests.support import write_jsonl

RECORD = '{"text": "words"}\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(RECORD)


def listed(folder, pattern, out="out", note=print):
    files = find_files(DataSettings(input=pattern), out, note)
    return [file.url.removeprefix(f"{folder}/") for file in files]


@pytest.mark.parametrize("pattern", [".", "*", "**/*.jsonl"])
def test_a_corpus_below_out_is_read_and_the_run_is_not(folder, pattern):
    write(folder, "g/a.jsonl", "g/model/b.jsonl", "dropped/sample.jsonl", "metrics.jsonl")
    assert listed(folder, pattern, out=".") == ["g/a.jsonl", "g/model/b.jsonl"]


def test_a_corpus_where_the_run_would_write_is_refused_with_the_cause(folder):
    write(folder, "tokens/a.jsonl")
    with pytest.raises(InputError, match=r"would write, such as .*a\.jsonl.*another out"):
        listed(folder, "tokens", out=".")


@pytest.mark.parametrize("pattern", ["g", "g/*", "g/**", "g/**/*.jsonl", "g/*/*.jsonl"])
def test_hidden_folders_links_and_runs_add_nothing(folder, pattern):
    write(folder / "g", "data/a.jsonl", ".git/b.jsonl", "data/.ipynb_checkpoints/a.jsonl")
    write(folder / "g/new", ".lacuna.json", "dropped/sample.jsonl", "metrics.jsonl")
    write(folder / "g/old", "recipe.yaml", "tokenizer/lacuna.json", "dropped/sample.jsonl")
    write(folder, "outside.txt")
    for link, target in {
        "alias": "data",
        "data/0.jsonl": "a.jsonl",
        "data/loop": "..",
        "peek": "new/dropped",
    }.items():
        (folder / "g" / link).symlink_to(target)
    assert listed(folder, pattern) == ["g/data/a.jsonl"]


def test_links_lead_to_other_folders_but_never_above_or_in_a_circle(folder):
    write(folder, "g/a.jsonl", "far/b.jsonl", "outside.txt")
    for link, target in {"g/far": "../far", "far/back": "../g", "g/up": ".."}.items():
        (folder / link).symlink_to(target)
    assert listed(folder, "g") == ["g/a.jsonl", "g/far/b.jsonl"]
    assert len(listed(folder, ["g", "far"])) == 2


def test_what_is_spelt_out_is_read(folder):
    write(folder, ".cache/a.jsonl", "run/.lacuna.json", "run/dropped/b.jsonl", "mine/dropped/c")
    assert listed(folder, ".cache/*") == listed(folder, ".cache") == [".cache/a.jsonl"]
    assert listed(folder, "run/dropped") == ["run/dropped/b.jsonl"]
    assert listed(folder, "mine") == ["mine/dropped/c"]


def test_predictions_and_their_receipts_are_no_data(folder):
    write(folder / "g", "a.jsonl", "predicted.jsonl", ".predicted.jsonl.lacuna")
    assert listed(folder, "g") == ["g/a.jsonl"]


@pytest.mark.parametrize("pattern", ["g", "g/*"])
def test_a_data_set_s_metadata_is_left_out_and_said(folder, pattern):
    write(folder / "g", "train.jsonl", "README.md", "LICENSE", "dataset_infos.json", "state.json")
    notes = []
    assert listed(folder, pattern, note=notes.append) == ["g/train.jsonl"]
    assert notes == [f"Left out 4 file(s) that describe the data, such as {folder}/g/LICENSE."]
    [task_file] = expand(pattern, "data.train", None, "out", print)
    assert task_file.url.endswith("train.jsonl")


def test_among_plain_text_a_readme_is_a_document(folder):
    write(folder / "g", "README.md", "guide.md")
    assert listed(folder, "g") == ["g/README.md", "g/guide.md"]


def test_runs_are_recognised_in_remote_storage():
    memory = fsspec.filesystem("memory")
    for name in ("a.jsonl", "metrics.jsonl", "old/.lacuna.json", "old/dropped/b.jsonl", ".git/c"):
        memory.pipe(f"/listing/{name}", RECORD.encode())
    files = find_files(DataSettings(input="memory://listing/*"), "memory://listing", print)
    assert [file.url.rpartition("listing/")[2] for file in files] == ["a.jsonl"]


def test_preparing_into_the_corpus_s_own_folder_reads_the_same_again(folder, commands, texts):
    (folder / "g").mkdir()
    write_jsonl(folder / "g/a.jsonl", [*texts[:40], ""])
    keys = ["gpt2-tiny", "data.input=.", "tokenizer.vocab_size=400"]
    for out in (".", ".", "second"):
        commands("prepare", *keys, f"out={out}")
        [source] = Manifest.load(f"{out}/shards").sources
        assert source["read"]["documents"] == 41
    assert (folder / "dropped/sample.jsonl").exists()
