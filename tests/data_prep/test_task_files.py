"""Task files as people have them, and how their texts are fitted into rows."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from data_prep.errors import InputError
from data_prep.settings import DataSettings
from data_prep.tasks import layout
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels, head_for
from data_prep.tasks.reading import read_examples
from data_prep.tasks.rows import Encoder
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import folder as tokenizers


@pytest.fixture
def read(tmp_path):
    def read(task, name, content, labelled=True, **data):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings = DataSettings(**data), TaskSettings(name=task)
        return read_examples(str(tmp_path / name), "FILE", *settings, print, labelled)

    return read


TWO = [('say "hi", ação', "1"), ('"no', "0")]
SAME = {
    "a.csv": 'id,Sentence,Label\r\n1,"say ""hi"", ação",1\r\n\r\n2,"""no",0\r\n',
    "b.csv": 'label;text\n1.0;"say ""hi"", ação"\n0.0;"""no"\n'.encode("utf-16"),
    "a.tsv.gz": gzip.compress('\ufeffsentence\tlabel\nsay "hi", ação\t1\n"no\t0'.encode()),
    "a.txt": 'review\tsentiment\nsay "hi", ação\t1\n"no\t0\n',
    "a.jsonl": "".join(json.dumps({"text": t, "label": int(n)}) + "\n" for t, n in TWO),
    "a.json": json.dumps({"data": [{"text": t, "label": n} for t, n in TWO]}, indent=1),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_examples_in_any_format(read, name):
    assert [(e.text, e.label) for e in read("classify", name, SAME[name])] == TWO


def test_columns_by_key_by_number_and_in_parquet(read, tmp_path):
    named = read(
        "classify", "a.csv", "x,y,z\na,b,c\n", text_field="z", pair_field="x", label_field="y"
    )
    assert [(e.text, e.second, e.label) for e in named] == [("c", "a", "b")]
    numbered = read("classify", "a.tsv", "2\tgood\n1\tbad\n", text_field="2", label_field="1")
    assert [(e.text, e.label) for e in numbered] == [("good", "2"), ("bad", "1")]
    [pair] = read("classify", "a.tsv", 'Quality\t#1 ID\t#1 String\t#2 String\n1\t7\t"a\tb "c"\n')
    assert (pair.text, pair.second, pair.label) == ('"a', 'b "c"', "1")
    table = pyarrow.table({"article": ["long"], "highlights": ["short"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert [(e.text, e.label) for e in read("summarize", "a.parquet", None)] == [("long", "short")]
    assert [(e.text, e.label) for e in read("classify", "a.txt", "a\n\nb", False)] == [
        ("a", None),
        ("b", None),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- O\n\nAna NNP B-PER\n# SYM O\n\n\nran VBD O"),
        ("a.tsv", "Ana\tB-PER\r\n#\tO\r\n\r\nran\tO\r\n"),
        ("a.conllu", "# text = x\n1-2\tx\t_\t_\n1\tAna\t_\tB-PER\n2\t#\t_\tO\n\n1\tran\t_\tO\n"),
        ("a.csv", "tokens,tags\nAna #,B-PER O\n['ran'],['O']\n"),
    ],
)
def test_tags(read, name, content):
    found = [(e.words, e.label) for e in read("tag", name, content)]
    assert found == [(["Ana", "#"], ["B-PER", "O"]), (["ran"], ["O"])]


def test_questions(read):
    qas = [
        {"id": "x", "question": "q", "answers": [{"text": "b", "answer_start": 2}]},
        {"question": "r", "answers": [], "is_impossible": True},
    ]
    squad = json.dumps({"data": [{"title": "t", "paragraphs": [{"context": "a b", "qas": qas}]}]})
    flat = "".join(
        json.dumps({"context": "a b", "question": q, "answers": {"text": t, "answer_start": s}})
        + "\n"
        for q, t, s in (("q", ["b"], [2]), ("r", [], []))
    )
    table = "context,question,answer,answer_start\na b,q,b,2\na b,r,,\n"
    for name, content in {"a.json": squad, "a.jsonl": flat, "a.csv": table}.items():
        found = [(e.text, e.second, e.label) for e in read("qa", name, content)]
        assert found == [("a b", "q", [["b", 2]]), ("a b", "r", [])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.txt",
            '{"article": "p", "questions": ["q"], "options": [["5", "0"]], "answers": ["B"]}',
        ),
        ("a.jsonl", '{"context": "p", "question": "q", "choices": ["5", "0"], "answer": "0"}'),
        ("a.csv", "passage,question,option1,option2,option3,label\np,q,5,0,,1"),
    ],
)
def test_choices(read, name, content):
    [found] = read("choice", name, content)
    assert (found.text, found.second, found.options, found.label) == ("p", "q", ["5", "0"], 1)


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", "body,label\na,1\n", "a.csv, line 1: no column is named 'text'"),
        ("classify", "a.csv", "text,y\na,1\n", "a.csv, line 2: .*'label'.*data.label_field"),
        ("classify", "a.csv", "text,label\na,1\nb,\n", "line 3: its label is empty"),
        ("classify", "a.csv", "text,label\na,b,1\n", "line 2: the row has 3"),
        ("classify", "a.csv", "text,label,label\na,0,1\n", "more than one column"),
        ("classify", "a.csv", "text,label\n", "no example"),
        ("classify", "a.jsonl", '{"text": "a", "label": 1}\n{"label": 1}', "line 2: no field"),
        ("classify", "a.jsonl", '{"text": null, "label": 1}', "line 1: .* holds null"),
        ("tag", "a.conll", "a O\n\nb O\nc\n", "line 4: it has 1 column"),
        ("tag", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "2 words and 1 tags"),
        ("choice", "a.jsonl", '{"question": "", "options": ["x", "y"], "answer": "C"}', "'C'"),
    ],
)
def test_a_bad_record_is_named(read, task, name, content, message):
    with pytest.raises(InputError, match=message):
        read(task, name, content)


@pytest.mark.parametrize(
    ("labels", "names", "kind", "first"),
    [
        (["10", "2", "-1"], ("-1", "2", "10"), "single", [2]),
        (["3", "0.5"], ("score",), "regression", [3]),
        ([["b"], [], ["a", "b"]], ("a", "b"), "multi", [0, 1]),
        ([{"x": "true", "y": "0"}], ("x", "y"), "multi", [1, 0]),
    ],
)
def test_the_kind_of_labels(labels, names, kind, first):
    examples = [Example("here", label=label) for label in labels]
    head = head_for(TaskSettings(name="classify"), examples)
    assert (head.labels, head.kind) == (names, kind)
    assert Labels(head, False).of(examples[0]).tolist() == first


@pytest.mark.parametrize("odd", ["Good", "good.", "3,5"])
def test_a_doubtful_label_is_named(odd):
    examples = [Example(f"line {n}", label=name) for n, name in enumerate([odd, "good", "bad"])]
    with pytest.raises(InputError, match=r"line 0: .*task.kind"):
        head_for(TaskSettings(name="classify"), examples)
    assert len(head_for(TaskSettings(name="classify", kind="single"), examples).labels) == 3


def test_one_word_among_numbers_does_not_make_them_classes():
    examples = [Example(f"line {n}", label=name) for n, name in enumerate(["0.5", "n/a", "2"])]
    for kind in ("auto", "regression"):
        with pytest.raises(InputError, match=r"line 1: .*number"):
            Labels(head_for(TaskSettings(name="classify", kind=kind), examples), False).of(
                examples[1]
            )


@pytest.fixture
def encode(pieces):
    def encode(task, example, seq_len, style="segments", **settings):
        fitted = layout.for_task(tokenizers.from_pieces(pieces), style, False, [])
        own = TaskSettings(name=task, **settings), seq_len, layout.Layout(fitted.pipeline)
        encoder = Encoder(*own, fitted.vocabulary, False, False)
        parts = list(encoder.parts([example], Labels(Head(task=task, labels=("O",)), False)))
        return (
            [part.row for part in parts],
            lambda ids: fitted.pipeline.decode(ids.tolist(), False),
            encoder.cut,
        )

    return encode


def test_windows_leave_no_gap_and_one_holds_any_answer(encode, texts):
    words = texts[0].split()[:40]
    for first in range(len(words) - 1):
        answer, start = " ".join(words[first : first + 2]), len(" ".join([*words[:first], ""]))
        example = Example("here", " ".join(words), "is", label=[[answer, start]])
        rows, decode, cut = encode("qa", example, 40)
        found = [decode(r["original"][r["target"][0] : r["target"][1] + 1]).strip() for r in rows]
        assert len(rows) > 3 and not cut
        assert set(found) == {answer, "<s>"}
    with pytest.raises(InputError, match="here: the answer 'zzz' is not in its passage"):
        encode("qa", Example("here", "a", "b", label=[["zzz", 0]]), 40)


def test_only_the_passage_of_a_choice_is_cut(encode):
    example = Example(
        "here", "the class " * 50, "which name", options=["a", "the type of it"], label=1
    )
    [row], decode, cut = encode("choice", example, 24)
    first, second = map(decode, np.split(row["original"], row["lengths"][:1]))
    assert cut and row["lengths"].max() == 24
    assert first.endswith("</s>which name a</s>") and "type" not in first
    assert second == first.replace("name a", "name the type of it")
    with pytest.raises(InputError, match="never cut"):
        encode("choice", example, 9)


def test_every_word_of_a_long_sentence_is_tagged(encode):
    words = ["ação", "the", "zzz"] * 20
    rows, _, cut = encode(
        "tag", Example("here", " ".join(words), words=words, label=["O"] * 60), 16
    )
    assert sum(len(row["places"]) for row in rows) == 60 and not cut


def test_gpts_delimiters_and_a_typed_special_token(encode):
    [row], decode, _ = encode(
        "classify", Example("here", "a </s>", "b", label="O"), 32, "delimited"
    )
    assert decode(row["original"]) == "<start>a </s><delimiter>b<extract>"
    assert 2 not in row["original"]
