"""The independent answer: `transformers` models, in a plain PyTorch loop."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from data_prep import storage
from training.hub import export
from training.models.initial import initial_weight
from training.models.transformer import Transformer
from training.order import Rows


def first_weights(arch, seed=0):
    return {name: initial_weight(arch, name, shape, seed) for name, shape in arch.shapes().items()}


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
        export.write_weights(family, arch, weights.__getitem__, folder)
        storage.write_json(f"{folder}/config.json", export.config_of(family, arch, vocabulary))
        auto = getattr(transformers, family.auto_class)
        model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def _padded(sequences, fill):
    return pad_sequence([torch.tensor(s) for s in sequences], True, fill)


def their_loss(model, objective, rows):
    """The mean over all targets of `rows`, taken as one batch."""
    inputs, targets = zip(*map(objective.input_and_target, rows), strict=True)
    ids, labels = _padded(inputs, 1), _padded(targets, -100)
    mask = _padded([np.ones_like(sequence) for sequence in inputs], 0)
    if model.config.is_encoder_decoder:
        return model(ids, attention_mask=mask, labels=labels).loss
    logits = model(ids, attention_mask=mask).logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def plain_loop(run):
    """Each step's loss and gradient norm, and the held-out loss at the end."""
    job, train = run.job, run.job.train
    weights = first_weights(job.arch, job.seed)
    model = their_model(run.recipe.family, job.arch, run.manifest.vocabulary, weights).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    betas = train.beta1, train.beta2
    optimizer = torch.optim.AdamW(groups, train.lr, betas, train.eps, train.weight_decay)
    rows, losses, norms = Rows(job.shards, run.manifest, job.seed), [], []
    for index in range(train.steps):
        done = (index - train.warmup_steps) / (train.steps - train.warmup_steps)
        share = (index + 1) / train.warmup_steps if done < 0 else 0.55 + 0.45 * np.cos(np.pi * done)
        for group in optimizer.param_groups:
            group["lr"] = train.lr * share
        batch = [rows.train(index * train.batch_size + i) for i in range(train.batch_size)]
        loss = their_loss(model, job.objective, batch)
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    held_out = [rows.valid(index) for index in range(train.eval_examples)]
    return losses, norms, their_loss(model.eval(), job.objective, held_out).item()
