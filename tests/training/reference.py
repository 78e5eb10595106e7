"""The independent answer: `transformers` models, in a plain PyTorch loop."""

import re
import tempfile
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from benchmarks.peer import peer_batch, permuted
from data_prep.io import storage
from training.data.order import Rows
from training.export import huggingface
from training.model.initial import initial_weight
from training.model.stack import Transformer


def first_weights(arch, seed=0):
    return {name: initial_weight(arch, name, seed) for name in arch.weights}


def rough_weights(arch):
    """Large enough, biases and norms too, that any mix-up shows."""
    rng = np.random.default_rng(0)
    return {
        name: weight + rng.normal(0, 0.2, weight.shape).astype(np.float32)
        for name, weight in first_weights(arch).items()
    }


def our_model(arch, weights, **options):
    model = Transformer(arch, **options)
    model.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return model


def their_model(family, arch, vocabulary, weights):
    with tempfile.TemporaryDirectory() as folder:
        huggingface.write_weights(family, arch, weights.__getitem__, folder)
        storage.write_json(f"{folder}/config.json", huggingface.config_of(family, arch, vocabulary))
        auto = getattr(transformers, family.auto_class)
        model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def their_loss(model, objective, vocabulary, rows, seq_len=32):
    """Each term's mean over all targets of `rows`, taken as one batch, added up."""
    kind = model.config.model_type
    batch = peer_batch(kind, objective, vocabulary, rows)
    if objective.loss == "causal_lm":  # their own shift would lose each row's last target
        targets = pad_sequence([torch.tensor(row["original"][1:]) for row in rows], True, -100)
        return F.cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1), targets.flatten())
    if kind == "xlnet":
        return _with_memory(model, objective, vocabulary, rows, batch, seq_len)
    if objective.name != "masked_span":
        return model(**batch).loss
    # Their decoder takes no position ids, so its position table is answered for.
    first = (batch["input_ids"] == vocabulary.mask).long().argmax(1, keepdim=True)
    places = (first + 1 + torch.arange(batch["labels"].shape[1])).clamp(max=seq_len)
    table = model.model.decoder.embed_positions
    with table.register_forward_hook(lambda *_: table.weight[places]):
        return model(**batch).loss


def their_balance(model, rows):
    """Their balancing loss of each row and layer by itself, as a mean over all tokens."""
    experts, active = model.config.num_experts, model.config.num_experts_per_tok
    inputs = [torch.tensor(row["original"][:-1]).long()[None] for row in rows]
    each = [
        load_balancing_loss_func((logits,), experts, active).expand(ids.shape[1]) / active
        for ids in inputs
        for logits in model(ids, output_router_logits=True).router_logits
    ]
    return torch.cat(each).mean()


def _with_memory(model, objective, vocabulary, rows, batch, seq_len):
    length = objective.segment_length(seq_len)
    model.transformer.mem_len = objective.memory or length
    total, memory = 0, None
    for start in range(0, batch["input_ids"].shape[1], length):
        part = {
            name: batch[name][:, start : start + length] for name in ("input_ids", "attention_mask")
        }
        orders = [[p - start for p in r["order"].tolist() if 0 <= p - start < length] for r in rows]
        part |= permuted(part, orders, vocabulary)
        labels = part.pop("labels").flatten()
        output = model(**part, mems=memory, use_mems=True)
        total += F.cross_entropy(output.logits.flatten(0, 1), labels, reduction="sum")
        memory = output.mems
    return total / sum(len(row["order"]) for row in rows)


class PlainLamb(torch.optim.AdamW):
    """Algorithm 2 of the paper: AdamW's step, scaled to the learning rate times the norm."""

    @torch.no_grad()
    def step(self):
        matrices, lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        before = [matrix.clone() for matrix in matrices]
        super().step()
        for matrix, old in zip(matrices, before, strict=True):
            move = matrix - old
            matrix.copy_(old + move * lr * old.norm() / move.norm())


class PlainMuon(torch.optim.AdamW):
    """PyTorch's Muon for the layers' matrices, in fp32 as ours is on a CPU."""

    def take(self, weights, train):
        """`weights` are those within the layers, by name. Each expert's projection is a matrix."""
        matrices = [p for name, p in weights.items() if p.ndim == 2 and ".mlp.gate." not in name]
        self.stacks = {
            p: [*map(torch.nn.Parameter, p.data.view(-1, p.shape[1] // parts, p.shape[2]))]
            for name, p in weights.items()
            if p.ndim == 3 and (parts := 1 + ("gate_up" in name))
        }
        matrices += [matrix for stack in self.stacks.values() for matrix in stack]
        self.muon = torch.optim.Muon(
            matrices, 0, train.weight_decay, train.muon_momentum, adjust_lr_fn="match_rms_adamw"
        )
        self.factor = train.muon_scale / 0.2

    def step(self):
        group, decay = self.muon.param_groups[0], self.defaults["weight_decay"]
        group.update(lr=self.param_groups[0]["lr"] * self.factor, weight_decay=decay / self.factor)
        for weight, stack in self.stacks.items():
            for matrix, grad in zip(stack, weight.grad.reshape(len(stack), -1), strict=True):
                matrix.grad = grad.view_as(matrix)
            weight.grad = None
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()
        self.muon.zero_grad()
        super().step()


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, weight):
        return weight * self.scale


def scales(family, arch):
    """Their weights that are ours times a scale. GPT-3, for one, learns Q before it is scaled."""
    mappings = family.exporter(arch).mappings(arch)
    return {mapping.theirs[0]: mapping.scale for mapping in mappings if mapping.scale != 1}


def plain_loop(run, batches=None):
    """Each step's loss and gradient norm, and the held-out loss at the end.

    `batches` may give each step's rows, with their length.
    """
    job, train, vocabulary = run.job, run.job.train, run.manifest.vocabulary
    weights = first_weights(job.arch, job.seed)
    model = their_model(run.recipe.family, job.arch, vocabulary, weights).train()
    for name, scale in scales(run.recipe.family, job.arch).items():
        weight = model.get_parameter(name)
        weight.data /= scale
        for layer in [each for each in model.modules() if getattr(each, "weight", None) is weight]:
            parametrize.register_parametrization(layer, "weight", Scaled(scale))
    exempt = {p: p.ndim == 1 or name.endswith("bias") for name, p in model.named_parameters()}
    groups = [
        {"params": [p for p in exempt if not exempt[p]]},
        {"params": [p for p in exempt if exempt[p]], "weight_decay": 0},
    ]
    kind = {"adamw": torch.optim.AdamW, "lamb": PlainLamb, "muon": PlainMuon}[train.optimizer]
    optimizer = kind(groups, train.lr, (train.beta1, train.beta2), train.eps, train.weight_decay)
    if kind is PlainMuon:
        named = model.named_parameters()
        optimizer.take({name: p for name, p in named if re.search(r"layers?\.\d", name)}, train)
    rows, losses, norms = Rows(job.shards, run.manifest, job.objective, job.seed), [], []
    for index in range(train.steps):
        done = (index - train.warmup_steps) / max(1, train.steps - train.warmup_steps)
        share = (index + 1) / train.warmup_steps if done < 0 else 0.55 + 0.45 * np.cos(np.pi * done)
        for group in optimizer.param_groups:
            group["lr"] = train.lr * share
        batch = [rows.train(index * train.batch_size + i) for i in range(train.batch_size)]
        batch, seq_len = batches[index] if batches else (batch, job.seq_len)
        loss = their_loss(model, job.objective, vocabulary, batch, seq_len)
        (
            loss + train.balancing * their_balance(model, batch) if job.arch.experts else loss
        ).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    held_out = [rows.valid(index) for index in range(train.eval_examples)]
    return (
        losses,
        norms,
        their_loss(model.eval(), job.objective, vocabulary, held_out, job.seq_len).item(),
    )


def flash_as_documented(q, k, v, query_starts, key_starts, most_q, most_k, p, causal, *_, **window):
    """What the GPU kernel computes, for [tokens, heads, width] or [rows, length, heads, width]."""

    def plain(q, k, v):
        behind = torch.arange(q.shape[-3])[:, None] - torch.arange(k.shape[-3])
        mask = behind <= window.get("window_size_left", 999)
        mask &= -behind <= (0 if causal else window.get("window_size_right", 999))
        by_head = (x.transpose(-2, -3) for x in (q, k, v))
        return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(-2, -3)

    if query_starts is None:
        return [plain(q, k, v)]
    assert query_starts[-1] == len(q) and key_starts[-1] == len(k)
    assert query_starts.diff().max() <= most_q and key_starts.diff().max() <= most_k
    queries = q.tensor_split(query_starts[1:-1].tolist())
    keys, values = (x.tensor_split(key_starts[1:-1].tolist()) for x in (k, v))
    return [torch.cat([plain(*each) for each in zip(queries, keys, values, strict=True)])]
