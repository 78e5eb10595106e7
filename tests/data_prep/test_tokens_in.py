"""Ids that other tools have made, in files that are written here by those tools' layouts."""

import gzip
import json
import struct
import tracemalloc
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from data_prep.costs import estimate
from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.readers import bins, sources
from data_prep.readers.base import Reading
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder
from data_prep.tokenizer.train import train_draft
from pipeline.resolve import defaults
from pipeline.resolve.run import ResolvedRun
from tests.support import prepare, small_recipe, tree_bytes, words, write_jsonl

BOS, PAD, EOS = 0, 1, 2


def megatron(path, documents, dtype="<u2", code=8):
    """Each document has two sequences, as it has with `--split-sentences`."""
    sequences = [part for ids in documents for part in (ids[:3], [*ids[3:], EOS])]
    lengths = list(map(len, sequences))
    offsets = list(accumulate((n * np.dtype(dtype).itemsize for n in lengths[:-1]), initial=0))
    starts = range(0, len(sequences) + 1, 2)
    layout = f"<QBQQ{len(lengths)}i{len(offsets)}q{len(starts)}q"
    index = struct.pack(layout, 1, code, len(lengths), len(starts), *lengths, *offsets, *starts)
    path.with_suffix(".idx").write_bytes(b"MMIDIDX\x00\x00" + index)
    np.array([*chain(*sequences)], dtype).tofile(path)


def nanogpt(path, documents, dtype="<u2"):
    np.array([index for ids in documents for index in (*ids, EOS)], dtype).tofile(path)


def llmc(path, documents, dtype="<u2", mark=(20240520, 1), first=EOS):
    stream = np.array([index for ids in documents for index in (first, *ids)], dtype)
    path.write_bytes(struct.pack("<256i", *mark, len(stream), *[0] * 253) + stream.tobytes())


def parquet(path, documents):
    table = pa.table({"n": range(len(documents)), "input_ids": documents})
    pyarrow.parquet.write_table(table, path, row_group_size=7)


def feather(path, documents):
    """Rows of one length, with a start token, an end token and padding."""
    width = 2 + max(map(len, documents))
    rows = [[BOS, *ids, EOS, *[PAD] * width][:width] for ids in documents]
    column = pa.array(rows, pa.list_(pa.int32(), width))
    pyarrow.feather.write_feather(pa.table({"input_ids": column}), path, chunksize=9)


def jsonl(path, documents):
    """Two documents are packed into each row."""
    pairs = zip(documents[::2], documents[1::2], strict=True)
    path.write_text("".join(json.dumps({"input_ids": [*a, EOS, *b]}) + "\n" for a, b in pairs))


def gzipped(path, documents):
    nanogpt(path, documents)
    path.write_bytes(gzip.compress(path.read_bytes()))


WRITERS = {
    "a_text_document.bin": megatron,
    "wide_text_document.bin": lambda path, documents: megatron(path, documents, "<i4", 4),
    "train.bin": nanogpt,
    "train.bin.gz": gzipped,
    "fineweb_train_000001.bin": llmc,
    "llama.bin": lambda path, documents: llmc(path, documents, "<u4", (20240801, 7), BOS),
    "a.parquet": parquet,
    "a.arrow": feather,
    "a.jsonl": jsonl,
}


@pytest.fixture(scope="module")
def some(texts):
    return [f"{text[:400]} Grüße, 世界." for text in texts[:60]]


@pytest.fixture(scope="module")
def ids(some, pieces):
    return sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(some)


@pytest.fixture(scope="module")
def decoder(pieces):
    fitted = tokenizers.fitted(tokenizers.from_pieces(pieces), small_recipe("gpt2", {}).objective)
    return Decoder(fitted.pipeline, fitted.vocabulary)


def read(path, decoder, **keys):
    data = DataSettings(**{"input": str(path), "format": "tokens"} | keys)
    found = find_sources(data, "out", print, decoder)
    return [r for part in found for r in part.records(Reading(part.url, data, decoder))]


def shards(folder, family, pieces, **data):
    settings = {f"data.{key}": value for key, value in data.items()} | {"out": folder}
    prepare(small_recipe(family, settings), pieces)
    found = {name: each for name, each in tree_bytes(folder / "shards").items() if ".tar" in name}
    assert {name[:5] for name in found} == {"train", "valid"}
    return found


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("part_bytes", [1 << 20, 170])
def test_each_layout_gives_its_documents_in_any_parts(
    tmp_path, some, ids, decoder, monkeypatch, name, part_bytes
):
    monkeypatch.setattr(sources, "PART_BYTES", part_bytes)
    monkeypatch.setattr(bins, "_CHUNK_TOKENS", 300)
    monkeypatch.setattr(bins, "_DOCUMENTS_AT_ONCE", 7)
    WRITERS[name](tmp_path / name, ids)
    (tmp_path / "meta.pkl").write_text("nanoGPT leaves this beside its files")
    found = read(tmp_path, decoder)
    assert [record.ids.tolist() for record in found] == ids
    assert [record.text for record in found] == some


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_ids_give_the_shards_of_their_text_with_any_cleaning(tmp_path, some, ids, pieces, family):
    extra = ["Write to ann@example.org, who knows a lot about all of this.", "No.", some[0], "Hm."]
    encode = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode
    megatron(tmp_path / "a.bin", ids + encode(extra))
    keys = {"filters": ["mask_addresses"], "min_chars": 9, "dedup": "near", "holdout": 0.2}
    text = write_jsonl(tmp_path / "text.jsonl", some + extra)
    wanted = shards(tmp_path / "one", family, pieces, input=text, **keys)
    keys |= {"input": tmp_path / "a", "format": "tokens"}
    assert shards(tmp_path / "two", family, pieces, **keys) == wanted


def test_a_byte_level_tokenizer_s_ids_give_the_same_sentences(tmp_path, corpus, some):
    data = DataSettings(input=str(corpus))
    settings = TokenizerSettings(vocab_size=400, algorithm="byte_bpe", sample_chars=20_000)
    draft = train_draft(find_sources(data, "out", print), data, settings)
    nanogpt(tmp_path / "a.bin", [draft.pipeline.encode(text).ids for text in some])
    found = []
    for file, form in ((write_jsonl(tmp_path / "a.jsonl", some), "auto"), ("a.bin", "tokens")):
        objective = small_recipe("bart", {}).objective
        tokenizers.save(draft, objective, str(tmp_path / form / "tokenizer"), "test")
        found.append(shards(tmp_path / form, "bart", None, input=tmp_path / file, format=form))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("model", "splitter", "text"),
    [
        (models.WordPiece, pre_tokenizers.BertPreTokenizer(), "a ab"),
        (models.Unigram, pre_tokenizers.Metaspace(), "a ab"),
    ],
)
def test_the_space_that_a_tokenizer_adds_is_no_text(model, splitter, text):
    pieces = {"</s>": 0, "a": 1, "##b": 2, "▁a": 3, "b": 4, "▁": 5, "[UNK]": 6}
    pipeline = Tokenizer(model(pieces if model is models.WordPiece else [(p, -1) for p in pieces]))
    pipeline.pre_tokenizer, pipeline.normalizer = splitter, normalizers.NFC()
    decoder, found = Decoder(pipeline, Vocabulary(7, (0,), 0, 0, 0)), pipeline.encode(text)
    ids, lengths = np.array(found.ids), np.array([3])
    assert decoder.texts(ids, lengths * 0, lengths) == [text]
    assert decoder.ends(ids, lengths, [text]).tolist() == [end for _, end in found.offsets]


@pytest.mark.parametrize("valid", ["val.bin", "val.jsonl"])
def test_the_held_out_file_has_ids_or_text(tmp_path, some, ids, pieces, valid):
    nanogpt(tmp_path / "train.bin", ids[:50])
    nanogpt(tmp_path / "val.bin", ids[50:])
    text, held = write_jsonl(tmp_path / "a.jsonl", some[:50]), tmp_path / "val.jsonl"
    wanted = shards(tmp_path / "a", "gpt2", pieces, input=text, valid=write_jsonl(held, some[50:]))
    keys = {"input": tmp_path / "train.bin", "format": "tokens", "valid": tmp_path / valid}
    assert shards(tmp_path / "b", "gpt2", pieces, **keys) == wanted


def test_folders_of_save_to_disk_give_their_text_or_their_ids(tmp_path, some, ids, decoder):
    import datasets

    rows = datasets.Dataset.from_dict({"text": some, "input_ids": ids})
    rows.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: row)  # which leaves a cache there
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "two")
    for folder in (tmp_path / "one", tmp_path / "two"):
        assert [record.ids.tolist() for record in read(folder, decoder)] == ids
        assert [record.text for record in read(folder, None, format="auto")] == some
    with pytest.raises(InputError, match=r"has the splits 'train', 'test'\. Name one"):
        sources.valid_files(DataSettings(valid=str(tmp_path / "two")), "out")

    rows.select([1, 2]).save_to_disk(tmp_path / "one", num_shards=2)  # the three shards stay
    for both in (tmp_path, tmp_path / "*"):
        assert [record.text for record in read(both, None, format="auto")] == [*some[1:3], *some]
    (tmp_path / "one/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"state\.json lists data-00001-of-00002\.arrow"):
        read(tmp_path / "one", decoder)


def test_megatron_s_name_is_taken_beside_its_folder_of_caches(tmp_path, ids, decoder):
    megatron(tmp_path / "a.bin", ids)
    (tmp_path / "a/cache").mkdir(parents=True)
    assert [record.ids.tolist() for record in read(tmp_path / "a", decoder)] == ids


def test_padding_is_left_out_where_it_is_the_unknown_token(tmp_path, pieces):
    vocabulary = Vocabulary(600, (), EOS, BOS, pad=3, unk=3)
    decoder = Decoder(tokenizers.from_pieces(pieces).pipeline, vocabulary)
    parquet(tmp_path / "a.parquet", [[400, 401, 3, 3]])
    assert [record.ids.tolist() for record in read(tmp_path / "a.parquet", decoder)] == [[400, 401]]


@pytest.mark.parametrize(("vocab_size", "width"), [(50_257, 2), (128_256, 4)])
def test_the_tokens_of_a_file_of_ids_are_foreseen(vocab_size, width):
    assert estimate.tokens([sources.Source("a.bin", 1000 * width, "")], vocab_size) == 1000


def test_a_task_reads_such_a_folder_with_the_names_of_its_labels(commands, tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["Fine.", "Dull."] * 9, "label": [1, 0] * 9})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "rows")
    keys = {"model.init": commands.model("bert"), "data.train": tmp_path / "rows"}
    keys |= {"data.seq_len": 32, "out": tmp_path / "run"}
    resolved = ResolvedRun(defaults.derive(defaults.task_tree("classify", words(keys))))
    assert resolved.recipe.imported.head.labels == ("bad", "good")


def cut(count, suffix=".bin"):
    def spoil(path):
        file = path.with_suffix(suffix)
        file.write_bytes(file.read_bytes()[:-count])

    return spoil


def beyond(write, index=600):
    return lambda path, documents: write(path, [*documents[:39], [5, 5, index, 5]])


@pytest.mark.parametrize(
    ("name", "write", "spoil", "message"),
    [
        ("a.bin", beyond(megatron), None, "a.bin, document 40: the id 600 is beyond .* 0 to 599"),
        ("a.bin", lambda path, _: nanogpt(path, [[5, 6], [7, 600]]), None, "token 5: the id 600"),
        ("a.parquet", beyond(parquet, -100), None, "row 40: the id -100 is beyond"),
        ("a.jsonl", beyond(jsonl, 1 << 40), None, "line 20: the id 1099511627776 is beyond"),
        (
            "a.jsonl",
            beyond(jsonl, 1.5),
            None,
            "line 20: the field 'input_ids' .* not a list of ids",
        ),
        ("a.parquet", beyond(parquet, None), None, "has a null among its ids"),
        ("a.parquet", beyond(parquet, 1.5), None, "holds list<.*double>, not lists of ids"),
        ("a.bin", lambda p, d: nanogpt(p, d, "<u4"), None, "wrong width: they seem to have 32"),
        ("a.bin", lambda p, d: nanogpt(p, d, "<i8"), None, "wrong width: they seem to have 64"),
        ("a.bin", lambda p, d: llmc(p, d, "<u4"), None, "wrong width.* 32 bits for each"),
        ("a.bin", lambda p, d: megatron(p, d, "<i4"), None, "wrong width: its offsets"),
        ("a.bin", lambda p, d: megatron(p, d, "<f4", 7), None, "no whole number"),
        ("a.bin", nanogpt, cut(1), "is cut off"),
        ("a.bin", llmc, cut(2), "is cut off: its llm.c header lists"),
        ("a.bin", megatron, cut(2), r"a.bin is cut off: .*a.idx lists"),
        ("a.bin", megatron, cut(8, ".idx"), "a.idx is cut off"),
        ("a_document.bin", nanogpt, None, "a_document.idx is missing"),
        ("a.arrow", feather, cut(9, ".arrow"), "is cut off or damaged"),
        ("a.parquet", parquet, cut(9, ".parquet"), "is cut off or damaged"),
        ("a.bin", lambda path, _: path.write_text("Some text. " * 9), None, "holds text, and no"),
        ("a.txt", lambda path, _: path.write_text("Some text."), None, "holds no ids"),
        ("a.jsonl", lambda path, _: write_jsonl(path, ["a"]), None, "no field 'input_ids'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, ids, decoder, name, write, spoil, message):
    write(tmp_path / name, ids)
    if spoil:
        spoil(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, decoder)


@pytest.mark.parametrize(("name", "write"), [("a.bin", llmc), ("a.parquet", parquet)])
def test_ids_that_are_read_as_text_name_the_key(tmp_path, ids, name, write):
    write(tmp_path / name, ids)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=r"data\.format=tokens"):
            read(path, None, format="auto")
    with pytest.raises(InputError, match=r"Name that in tokenizer\.path or model\.init"):
        read(tmp_path / name, None)


def test_ids_that_spell_the_mark_of_gzip_are_ids(tmp_path):
    pipeline = Tokenizer(models.WordLevel({"a" * (n == 0) or str(n): n for n in range(35_700)}))
    nanogpt(tmp_path / "a.bin", [[0x8B1F, 8]])
    [record] = read(tmp_path / "a.bin", Decoder(pipeline, Vocabulary(35_700, (), EOS, EOS, EOS)))
    assert record.ids.tolist() == [0x8B1F, 8]


def test_a_file_without_end_tokens_is_read_in_flat_memory(tmp_path, decoder, monkeypatch):
    monkeypatch.setattr(bins, "MAX_DOCUMENT_TOKENS", 50_000)
    np.full(8_000_000, 300, "<u2").tofile(tmp_path / "a.bin")
    data = DataSettings(input=str(tmp_path), format="tokens")
    tracemalloc.start()
    parts = find_sources(data, "out", print, decoder)
    total = sum(len(r.ids) for p in parts for r in p.records(Reading(p.url, data, decoder)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(parts) > 1 and total == 8_000_000 and peak < 8e6


def test_a_new_index_is_a_new_source_and_documents_can_be_counted(tmp_path, ids, decoder):
    for name in "ab":
        megatron(tmp_path / f"{name}.bin", ids)
    assert len(read(tmp_path, decoder, max_documents=70)) == 70
    for path in (tmp_path, tmp_path / "a.bin", tmp_path / "a.idx"):
        data = DataSettings(input=str(path), format="tokens")
        before = list(find_sources(data, "out", print, decoder))
        (tmp_path / "a.idx").touch()
        assert list(find_sources(data, "out", print, decoder)) != before


def test_the_commands_take_ids_with_a_model_s_tokenizer(commands, tmp_path, some, ids):
    model, text = commands.model("gpt2"), write_jsonl(tmp_path / "a.jsonl", some)
    llmc(file := tmp_path / "a.bin", ids)
    scores = commands.json("eval", "lm", model, file, "data.format=tokens")
    assert scores == commands.json("eval", "lm", model, text)
    keys = {"data.input": file, "data.format": "tokens", "model.init": model, "data.seq_len": 32}
    command = "gpt2-tiny", *words(keys | {"out": tmp_path / "run"})
    assert commands.json("prepare", *command, "--sample", 9)["kept"]["documents"] == 9
    assert commands.json("plan", *command)["corpus"]["tokens"] > 0
    assert commands.json("prepare", *command)["tokens"] == sum(map(len, ids))
