"""Each task's token ids, loss, gradient and predictions, beside its export in `transformers`."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from pytest import approx
from safetensors.torch import load_file

from tests.training.commands import examples, lines
from tests.training.reference import scales
from tests.training.without_deepspeed import norm_of, one_pass
from training.export.importing import read_model
from training.families import FAMILIES

ONE_STEP = {"train.steps": 1, "train.batch_size": 6, "data.seq_len": 48}
OWN_CLASS = [name for name in FAMILIES if name != "mass"]


class BodyAndHead(torch.nn.Module):
    """For an export that no class holds: the body of `transformers`, and one linear layer."""

    def __init__(self, folder):
        super().__init__()
        assert "No `transformers` class" in Path(folder, "README.md").read_text()
        self.body = transformers.AutoModel.from_pretrained(folder)
        self.config = self.body.config
        stored = load_file(f"{folder}/model.safetensors")
        name = "qa_outputs" if "qa_outputs.weight" in stored else "classifier"
        self.weight = torch.nn.Parameter(stored[f"{name}.weight"])
        self.bias = torch.nn.Parameter(stored[f"{name}.bias"])

    def forward(self, **batch):
        if self.config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch["input_ids"]
        logits = F.linear(self.body(**batch).last_hidden_state, self.weight, self.bias)
        return SimpleNamespace(
            logits=logits, start_logits=logits[..., 0], end_logits=logits[..., 1]
        )


def load(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    classes = transformers.AutoConfig.from_pretrained(folder).architectures
    if not classes:
        return BodyAndHead(folder), tokenizer
    kind = getattr(transformers, classes[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, tokenizer


# Each gives one record's token ids, its losses and its prediction, from `transformers` alone.


def their_class(record, model, tokenizer):
    names = model.config.label2id
    texts = (record[key] for key in ("text", "premise", "hypothesis") if key in record)
    batch = tokenizer(*texts, return_tensors="pt")
    if "labels" in record:
        output = model(
            **batch, labels=torch.tensor([[float(n in record["labels"]) for n in names]])
        )
        prediction = [name for name in names if output.logits[0, names[name]] > 0]
    elif isinstance(record["label"], float):
        output = model(**batch, labels=torch.tensor([record["label"]]))
        prediction = approx(output.logits.item(), abs=1e-4)
    else:
        output = model(**batch, labels=torch.tensor([names[record["label"]]]))
        prediction = model.config.id2label[int(output.logits.argmax())]
    return batch["input_ids"][0], output.loss[None], prediction


def their_tags(record, model, tokenizer):
    text = " ".join(record["tokens"])
    batch = tokenizer(text, return_tensors="pt")
    starts = [0, *(index + 1 for index, char in enumerate(text) if char == " ")]
    logits = model(**batch).logits[0, [batch.char_to_token(start) for start in starts]]
    tags = torch.tensor([model.config.label2id[tag] for tag in record["tags"]])
    prediction = [model.config.id2label[index] for index in logits.argmax(1).tolist()]
    return batch["input_ids"][0], F.cross_entropy(logits, tags, reduction="none"), prediction


def their_answer(record, model, tokenizer):
    batch = tokenizer(record["question"], record["context"], return_tensors="pt")
    [answer] = record["answers"]
    edges = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
    targets = torch.tensor([batch.char_to_token(0, edge, 1) for edge in edges])
    output = model(**batch)
    logits = torch.cat([output.start_logits, output.end_logits])
    inside = [index for index, text in enumerate(batch.sequence_ids()) if text == 1]
    spans = [(a, b) for a in inside for b in inside if a <= b]
    starts, ends = logits.tolist()
    first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
    text = record["context"][batch.token_to_chars(first).start : batch.token_to_chars(last).end]
    return batch["input_ids"][0], F.cross_entropy(logits, targets, reduction="none"), text.strip()


def their_choice(record, model, tokenizer):
    asked = [f"{record['question']} {option}" for option in record["options"]]
    batch = tokenizer([record["article"]] * len(asked), asked, return_tensors="pt", padding=True)
    ids = batch["input_ids"][batch["attention_mask"].bool()]
    if "MultipleChoice" in type(model).__name__:
        batch = {name: tensor[None] for name, tensor in batch.items()}
    odds = model(**batch).logits.flatten().log_softmax(0)
    return ids, -odds["ABCD".index(record["answer"])][None], "ABCD"[odds.argmax()]


def their_text(record, model, tokenizer):
    batch = tokenizer(record["source"], return_tensors="pt")
    source = batch["input_ids"][0]
    target = tokenizer(record["target"], add_special_tokens=False)["input_ids"]
    target = [*target, tokenizer.eos_token_id]
    written = model.generate(**batch)[0]
    if model.config.is_encoder_decoder:
        if model.generation_config.forced_bos_token_id is not None:
            target = [tokenizer.bos_token_id, *target]
        loss = model(**batch, labels=torch.tensor([target])).loss
    else:
        labels = torch.tensor([[-100] * len(source) + target])
        loss = model(torch.tensor([source.tolist() + target]), labels=labels).loss
        written = written[len(source) :]
    text = tokenizer.decode(written, skip_special_tokens=True).strip()
    return source, loss.expand(len(target)), text


THEIRS = {
    "classify": their_class,
    "tag": their_tags,
    "qa": their_answer,
    "choice": their_choice,
    "summarize": their_text,
    "translate": their_text,
}


def compare(commands, base, task, records, **settings):
    """Fine-tune for no step, and check that `transformers` computes the same with the export."""
    if THEIRS[task] is their_text:
        settings |= {"task.beams": 3, "task.target_len": 16}
    settings |= ONE_STEP | {"train.balancing": 0}
    ours = one_pass(commands.finetune, task, base, commands.file(records), settings)
    model, tokenizer = load(ours.result["model"])
    found = (THEIRS[task](record, model, tokenizer) for record in records)
    ids, losses, predictions = zip(*found, strict=True)
    loss = torch.cat(losses).mean()
    loss.backward()
    family, arch = read_model(ours.result["model"])
    for name, scale in scales(FAMILIES[family], arch).items():
        model.get_parameter(name).grad *= scale

    assert sorted(row["original"].tolist() for row in ours.rows) == sorted(i.tolist() for i in ids)
    assert ours.losses[0] == approx(loss.item(), abs=1e-4)
    assert ours.grad_norm == approx(norm_of(p.grad for p in model.parameters()), rel=1e-3)
    predicted = [each["prediction"] for each in lines(f"{ours.result['out']}/predictions.jsonl")]
    assert predicted == list(predictions)
    return SimpleNamespace(model=model, tokenizer=tokenizer, ids=ids, predictions=predictions)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((f, kind) for f in OWN_CLASS for kind in ("pair", "tag", "qa", "choice")),
        *(("bert", "multi"), ("roberta", "regression"), ("mass", "classify")),
    ],
)
def test_loss_gradient_and_predictions_are_those_of_transformers(commands, family, kind):
    task = kind if kind in THEIRS else "classify"
    compare(commands, commands.model(family), task, examples(kind, 6))


@pytest.mark.parametrize("family", ["gpt1", "gpt3", "qwen3", "bart", "t5"])
def test_summaries_are_those_of_transformers(commands, family):
    theirs = compare(commands, commands.model(family), "summarize", examples("summarize", 6))
    edges = theirs.tokenizer.decode(theirs.ids[0][[0, -1]])
    assert edges.endswith({"bart": "<s></s>", "t5": "</s>"}.get(family, "<start><delimiter>"))
    assert len(set(theirs.predictions)) > 1 or family != "gpt3"


def test_translations_are_those_of_transformers(commands):
    languages = {"task.languages": ["de", "en"]}
    records = examples("translate", 6)
    theirs = compare(commands, commands.model("mass"), "translate", records, **languages)
    starts = [theirs.ids[0][0], theirs.model.config.decoder_start_token_id]
    assert theirs.tokenizer.decode(starts) == "<lang:de><lang:en>"


def with_markers(folder, to):
    """The model after a user has added two tokens, one of them as special."""
    model, tokenizer = load(folder)
    tokenizer.add_tokens(["<e1>"])
    tokenizer.add_tokens(["</e1>"], special_tokens=True)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(to)
    tokenizer.save_pretrained(to)
    return to


def marked(record):
    """With both markers after its text, where they move no answer."""
    if "tokens" in record:
        return {"tokens": [*record["tokens"], "<e1>", "</e1>"], "tags": [*record["tags"], "O", "O"]}
    texts = record.keys() & {"text", "context", "article", "source", "target"}
    return record | {key: f"{record[key]} <e1>name</e1>" for key in texts}


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "classify"),
        ("roberta", "tag"),
        ("distilbert", "qa"),
        ("gpt2", "choice"),
        ("gpt2", "summarize"),
        ("bart", "translate"),
    ],
)
def test_added_tokens_are_whole_here_and_in_the_export(commands, family, task):
    base = with_markers(commands.model(family), commands.path("marked"))
    records = list(map(marked, examples(task, 6)))
    settings = {"data.seq_len": 64, "task.source_layers": 0}
    theirs = compare(commands, base, task, records, **settings)
    assert {"<e1>", "</e1>"} < set(theirs.tokenizer.convert_ids_to_tokens(theirs.ids[0]))
