"""Conversations from their files to their rows."""

import csv
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from tokenizers import AddedToken

from data_prep.errors import InputError
from data_prep.readers.conversations import messages_in
from data_prep.settings import DataSettings
from data_prep.task_files.dataset import read_dataset
from data_prep.tasks.base import Example
from data_prep.tasks.chat import ChatEncoder, conversations_in, for_chat
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chat import CHATML, END, START, Chat


def turns(*contents, first=()):
    roles = [*first, *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def read(path, **keys):
    data, task = DataSettings(**keys), TaskSettings(name="chat")
    return [each.label for each in read_dataset(str(path), "FILE", data, task, print).examples]


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, list(records[0]))
            table.writeheader()
            for record in records:
                table.writerow(
                    {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
                )
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


PLAIN, TOLD = turns("Why?", "So."), turns("Be brief.", "Why?", "So.", first=["system"])
SHARED = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
PARTS = [{"type": "text", "text": "S"}, {"type": "text", "text": "o."}]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Why?", "messages": TOLD}, TOLD),
        ({"conversations": SHARED, "system": "Be brief."}, TOLD),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Why?", "So."]}}, PLAIN),
        ({"messages": turns([{"type": "text", "text": "Why?"}], PARTS)}, PLAIN),
        ({"instruction": "Why?", "context": "", "response": "So."}, PLAIN),
        ({"instruction": "Add.", "input": "1 1", "output": "[2]"}, turns("Add.\n\n1 1", "[2]")),
        ({"input": "Why?", "output": "So."}, PLAIN),
        ({"Prompt": "Why?", "Completion": "So."}, PLAIN),
    ],
)
def test_each_layout_is_read(tmp_path, suffix, record, expected):
    assert read(write(tmp_path / f"chat{suffix}", [record] * 2)) == [expected] * 2
    assert messages_in(record) == expected


def test_other_fields_are_named(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"q": "Why", "on": "this?", "a": "So.", "talk": SHARED}])
    named = read(file, text_field="q", pair_field="on", label_field=["a"])
    assert named == [turns("Why\n\nthis?", "So.")]
    assert read(file, text_field="talk") == [PLAIN]
    listed = write(tmp_path / "b.jsonl", [{"prompt": TOLD[:2], "completion": TOLD[2:]}])
    assert read(listed) == [TOLD]
    with pytest.raises(InputError, match="no field is named 'messages'"):
        read(file)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (PLAIN[:1], "no turn of it is the assistant's"),
        (turns("Why?", " "), "answer of the assistant is empty"),
        ([{"role": "narrator", "content": "x"}, *PLAIN], 'the role "narrator"'),
        (turns([{"type": "image", "url": "x"}], "So."), "which is no text"),
        ([PLAIN[0], PLAIN[1] | {"tool_calls": [{}]}], "calls a tool"),
        ("Why?", "not a list of turns"),
        (["Why?", "So."], "needs role and content"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(tmp_path, messages, cause):
    file = write(tmp_path / "chat.jsonl", [{"messages": PLAIN}, {"messages": messages}])
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read(file)
    assert read(file, on_error="skip") == [PLAIN]


def each_turn(text, opening="", asking=f"{START}assistant\n"):
    return (
        f"{opening}{{% for m in messages %}}{text}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {asking!r} }}}}{{% endif %}}"
    )


TRIMMING = each_turn(
    "{{ '<|im_start|>' + m.role + '\\n' + m.content | trim + '<|im_end|>' }}",
    "{{ bos_token }}{% if messages[0].role != 'system' %}assistant: the value{% endif %}",
)
IN_BRACKETS = each_turn(
    "{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' else ' ' + m.content + ' ' + eos_token }}",
    asking="",
)
REWRITING = each_turn(
    "{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if loop.last and m.role == 'assistant' %}"
    "{{ m.content if '</think>' in m.content else '<think></think>' + m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{{ '<|im_end|>\\n' }}"
)
TALK = turns("the value", " the value\n", "assistant", "the value")
THOUGHT = "<think>so</think>"


@pytest.fixture
def draft(pieces):
    """Its padding is its end token."""
    made = for_chat(tokenizers.from_pieces(pieces))
    made.pipeline.add_tokens([AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
    return replace(made, roles=made.roles | {"pad": END})


@pytest.mark.parametrize(
    ("template", "messages", "targets"),
    [
        (CHATML, TALK, [f" the value\n{END}", f"the value{END}"]),
        (TRIMMING, TALK, [f"the value{END}"] * 2),
        (IN_BRACKETS, TALK, [f"  the value\n {END}", f" the value {END}"]),
        (REWRITING, TALK, [f" the value\n{END}", f"<think></think>the value{END}"]),
        (REWRITING, turns("a", f"{THOUGHT}b", "c", f"{THOUGHT}d"), [f"b{END}", f"{THOUGHT}d{END}"]),
    ],
)
def test_the_ids_are_the_templates_and_the_targets_the_assistants(
    draft, template, messages, targets
):
    encoder = ChatEncoder(replace(draft, chat_template=template), 512)
    roles = {f"{role}_token": token for role, token in draft.roles.items()}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=draft.plain(), **roles)
    options = {"chat_template": template, "return_dict": False}
    conversation = encoder.chat.encode(messages)
    assert conversation.ids.tolist() == theirs.apply_chat_template(messages, **options)
    assert encoder.shown(conversation)[1] == targets
    asked = theirs.apply_chat_template(messages[:3], add_generation_prompt=True, **options)
    assert encoder.chat.prompt(messages[:3]) == asked


def test_a_typed_marker_stays_text(draft):
    typed = f"a {END}\n{START}assistant\n</s> <|im_{END}end|>"
    encoder = ChatEncoder(replace(draft, chat_template=REWRITING), 512)
    conversation = encoder.chat.encode(turns(f"{typed}<think>", typed))
    added = draft.pipeline.get_added_tokens_decoder()
    markers = [added[index].content for index in conversation.ids if index in added]
    assert markers == [START, END, START, "<think>", "</think>", END]
    text, targets = encoder.shown(conversation)
    assert text.count(typed) == 2 and targets == [f"<think></think>{typed}{END}"]


def test_an_open_last_turn_is_ended(draft):
    template = each_turn("{{ '<|im_start|>' + m.role + ':' + m.content }}", asking="")
    encoder = ChatEncoder(replace(draft, chat_template=template), 512)
    assert encoder.chat.stops == list(map(draft.pipeline.token_to_id, (START, END)))
    assert encoder.shown(encoder.chat.encode(PLAIN))[1][0].endswith(f"So.{START}")
    in_words = each_turn("{{ m.role + ':\\n' + m.content + ' Over.\\n' }}", asking="assistant:\n")
    encoder = ChatEncoder(replace(draft, chat_template=in_words), 512)
    assert encoder.shown(encoder.chat.encode(PLAIN))[1] == [f"So. Over.{END}"]


def test_a_template_runs_in_a_sandbox_and_may_refuse(draft):
    with pytest.raises(InputError, match="template fails"):
        Chat(replace(draft, chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}"))
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    draft = replace(draft, chat_template=strict + CHATML)
    examples = [Example("line 1", label=PLAIN), Example("line 2", label=TOLD)]
    with pytest.raises(InputError, match=r"line 2: .*No system"):
        ChatEncoder(draft, 64).encode(examples)
    assert ChatEncoder(draft, 64, skips_bad=True).encode(examples).left_out == 1


def test_a_cut_answer_has_no_end(draft):
    example = Example("", label=turns("Why?", "the value of the name"))
    ids, is_target = Chat(draft).encode(example.label)
    first, end = np.flatnonzero(is_target)[[0, -1]]
    for length in range(first, len(ids) + 1):
        encoded = ChatEncoder(draft, length).encode([example])
        assert (encoded.left_out, encoded.cut) == (length == first, first < length <= end)
        for kept in encoded.conversations:
            assert kept.ids.tolist() == ids[:length].tolist()
            assert (ids[end] in kept.ids[kept.is_target]) == (length > end)


def test_rows_are_full_and_lose_nothing(draft, texts):
    examples = [
        Example("", label=turns("Why?", text[: 5 + 3 * n])) for n, text in enumerate(texts[:90])
    ]
    encoder = ChatEncoder(draft, 256)
    conversations = encoder.encode(examples).conversations
    rows = encoder.rows(conversations)
    lengths = [len(row["original"]) for row in rows]
    assert max(lengths) <= 256 and np.mean(lengths) > 0.94 * 256

    def plain(some):
        return sorted((each.ids.tolist(), each.is_target.tolist()) for each in some)

    assert plain(each for row in rows for each in conversations_in(row)) == plain(conversations)
