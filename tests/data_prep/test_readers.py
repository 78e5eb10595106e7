import gzip
import json

import fsspec
import pytest

from data_prep.errors import InputError
from data_prep.readers import documents
from data_prep.settings import DataSettings
from data_prep.sources import find_sources

TEXTS = ["Lei nº 5\u2028still\u2029one\x85document", "two\nlines", "x" * 9000, "日本語 🙂"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content)
    return list(documents(str(folder / name), DataSettings(**settings)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n\n").encode(),
        CLEAN.rstrip().encode(),
        b"".join(gzip.compress(f"{line}\n".encode()) for line in CLEAN.split("\n")),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "blank lines", "no last newline", "joined gzip"],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    assert read(tmp_path, "a.b.JSONL", content) == TEXTS


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\nb\n\n \nc\n"]), ("block", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_text_units(tmp_path, unit, expected):
    assert read(tmp_path, "a.txt", b"a\r\nb\n\n \nc\n", text_unit=unit) == expected


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    content = "ok\nação".encode("cp1252")
    with pytest.raises(InputError, match=r"a\.txt, line 2.*data\.encoding"):
        read(tmp_path, "a.txt", content)
    assert read(tmp_path, "a.txt", content, encoding="cp1252") == ["ok\nação"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "broken JSON"),
        ('{"body": "x"}', "no field 'text'; it has 'body'"),
        ('{"text": 5}', "not a string"),
        ("[1]", "one JSON object"),
        ('{"text": "\\ud800"}', "surrogate"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(6),
)
def test_a_bad_record_names_its_file_and_line(tmp_path, line, cause):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 5: .*{cause}"):
        read(tmp_path, "a.jsonl", (CLEAN + line).encode())


def test_a_cut_off_gzip_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.jsonl\.gz is cut off"):
        read(tmp_path, "a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9])


def test_a_folder_gives_its_text_files_once_and_never_the_run(tmp_path):
    for name in ("b.txt", "sub/a[1].txt", ".hidden.txt", "logo.png", "run/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    notes, data = [], DataSettings(input=[str(tmp_path), f"{tmp_path}/*.txt"])
    found = find_sources(data, str(tmp_path / "run"), notes.append)
    assert [source.url for source in found] == [f"{tmp_path}/b.txt", f"{tmp_path}/sub/a[1].txt"]
    assert "logo.png" in notes[0]


def test_urls_and_max_documents():
    for name in "ab":
        fsspec.filesystem("memory").pipe(f"/corpus/{name}.jsonl", CLEAN.encode())
    data = DataSettings(input="memory://corpus/*.jsonl", max_documents=6)
    found = [text for source in find_sources(data, "out", print) for text in source.documents(data)]
    assert found == TEXTS + TEXTS[:2]
