"""Finds out what a `transformers` model holds and computes, by building it and running it once.

All weights of that copy lie in one piece of memory, so a model of any size can be probed.
"""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.auto import tokenization_auto
from transformers.pytorch_utils import Conv1D

from data_prep.errors import InputError
from data_prep.objectives.base import IGNORED
from training.model.foreign.architecture import ForeignArchitecture
from training.model.foreign.code import Code
from training.model.foreign.network import (
    CONFIG_KEYS,
    build,
    call,
    config_key,
    logits_of,
    takes,
    tensors_of,
)
from training.model.spec import STD, Axis, Weight, Weights
from training.settings import MAX_POSITIONS

_LENGTH = 8
_LARGE = 30
"""Logits of this size show any cap that the model puts on them."""


@cache
def probed(config: str, class_name: str, code: Code | None, is_masked: bool) -> ForeignArchitecture:
    size = json.loads(config)["vocab_size"]
    sizes: dict[str, Any] = dict.fromkeys(("hidden", "heads", "ffn", "positions", "dropout"), 0)
    arch = ForeignArchitecture(
        config=config, class_name=class_name, code=code, vocab_size=size, **sizes
    )
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            return _probe(arch, is_masked)
    except InputError:
        raise
    except Exception as error:  # a config or a user's code may fail in any way
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise InputError(f"{class_name} does not run with this config: {cause}") from None


@torch.no_grad()
def keeps_texts_apart(arch: ForeignArchitecture) -> bool:
    """Whether a text in a row sees nothing of the one before it, if its positions start anew."""
    if arch.own_loss:  # which it would take across their border
        return False
    ids = torch.arange(arch.vocab_size - _LENGTH, arch.vocab_size)[None]
    half = _LENGTH // 2
    other = torch.cat([ids[:, half:], ids[:, half:]], 1)
    positions = torch.arange(_LENGTH)[None] % half
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network = _with_any_weights(arch).eval()
    if not takes(network, "position_ids"):
        return False
    first, second = (logits_of(call(network, x, position_ids=positions)) for x in (ids, other))
    return first[:, half:].equal(second[:, half:])


def _with_any_weights(arch: ForeignArchitecture) -> Any:
    network = build(arch)
    values = STD * torch.randn(max(parameter.numel() for parameter in network.parameters()))
    for parameter in network.parameters():
        own = values[: parameter.numel()].view_as(parameter)
        parameter.data = own if parameter.ndim > 1 else 1 + own
    return network


def _probe(arch: ForeignArchitecture, is_masked: bool) -> ForeignArchitecture:
    wider = build(replace(arch, vocab_size=arch.vocab_size + 1))
    network = _with_any_weights(arch)
    layer_list, layers = _layers(network)
    called = set()
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: called.add(module))
    before = {name: buffer.clone() for name, buffer in network.named_buffers()}
    if _sees_later_tokens(network, arch.vocab_size) and not is_masked:
        raise InputError(
            f"{arch.class_name} lets a token see those after it, so it would learn to copy them. "
            "Make its attention causal, or train it with objective.name=masked."
        )
    head = _head(network.train(), arch.vocab_size, is_masked)
    tensors = tensors_of(network)
    for name, old in before.items():
        if name in tensors and not torch.allclose(old.float().to(old), tensors[name], 0, 0, True):
            raise InputError(
                f"{arch.class_name} cannot be trained: its buffer {name} changes in each pass or "
                "does not fit fp32, so a run would depend on how its batches are split"
            )
    layer_list = layer_list if called == set(layers) else ""
    kind, count = network.config.model_type, len(layers) or 1
    forced = kind in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS and not arch.code
    return replace(
        arch,
        declared=tuple(_declare(network, wider, layers, layer_list, bool(arch.code)).items()),
        layer_list=layer_list,
        copies=_names(network)[1],
        overrules_tokenizer=forced
        and tokenization_auto.TOKENIZER_MAPPING_NAMES[kind] != "TokenizersBackend",
        masked_head=is_masked,
        encoder_layers=count if is_masked else 0,
        decoder_layers=0 if is_masked else count,
        **_sizes(network),
        **head,
    )


def _layers(network: nn.Module) -> tuple[str, list[nn.Module]]:
    """The list of modules that has the most weights, with its name."""
    lists = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    name = max(lists, key=lambda n: sum(p.numel() for p in lists[n].parameters()), default="")
    return name, list(lists.get(name, ()))


def _sizes(network: Any) -> dict[str, Any]:
    settings = network.config.to_dict()
    sizes = {key: settings.get(config_key(network.config, key)) for key in CONFIG_KEYS}
    sizes = {key: size for key, size in sizes.items() if isinstance(size, int) and size > 0}
    tables = [each for each in network.modules() if isinstance(each, nn.Embedding)]
    hidden = sizes.get("hidden") or tables[0].embedding_dim
    positions = sizes.get("max_positions", MAX_POSITIONS)
    for table in tables[1:]:  # as in RoBERTa, the positions may start after a row for padding
        if table.num_embeddings == positions and table.padding_idx is not None:
            positions -= table.padding_idx + 1
    return {key: sizes.get(key) for key in ("kv_heads", "head_size")} | {
        "hidden": hidden,
        "heads": sizes.get("heads", 1),
        "ffn": sizes.get("ffn", 4 * hidden),
        "tied": "tied" in sizes,
        "positions": positions,
        "dropout": max(dropouts(settings).values(), default=0),
    }


def dropouts(config: dict[str, Any]) -> dict[str, float]:
    """The keys of a config that are rates of dropout. `transformers` has no list of them."""
    return {
        key: rate
        for key, rate in config.items()
        if ("dropout" in key or "pdrop" in key) and type(rate) in (int, float)
        if not key.startswith(("summary", "pooler", "classifier", "cls"))  # those of a task's head
    }


@torch.no_grad()
def _sees_later_tokens(network: Any, vocab_size: int) -> bool:
    ids = torch.arange(vocab_size - _LENGTH, vocab_size)[None]
    other = torch.cat([ids[:, :-1], ids[:, :1]], 1)
    first, second = (logits_of(call(network.eval(), each)) for each in (ids, other))
    if first.shape != (1, _LENGTH, vocab_size):
        wanted = [1, _LENGTH, vocab_size]
        raise ValueError(f"it must give logits of the shape {wanted}, and gave {list(first.shape)}")
    return bool((first - second)[:, :-1].abs().max() > 1e-4 * first.std())


def _head(network: Any, vocab_size: int, is_masked: bool) -> dict[str, Any]:
    """What becomes of the output projection's result, on its way to the logits and to the loss."""
    ids = torch.arange(vocab_size - _LENGTH, vocab_size)[None]
    noise = (_LARGE * torch.randn(1, _LENGTH, vocab_size)).requires_grad_()
    head = network.get_output_embeddings()
    is_linear = type(head) is nn.Linear and head.out_features == vocab_size
    hook = head.register_forward_hook(lambda *_: noise) if is_linear else None
    labels = ids.where(torch.arange(_LENGTH) != 2, IGNORED)
    try:
        output = call(network, ids, **({"labels": labels} if takes(network, "labels") else {}))
    except IndexError:
        raise ValueError(f"its loss must ignore a label of {IGNORED}") from None
    logits, loss = logits_of(output), output.get("loss")

    own_loss = None
    if loss is not None:
        plain = {"aligned": F.cross_entropy(logits[0].float(), labels[0])}
        if not is_masked:
            plain = {"shifted": F.cross_entropy(logits[0, :-1].float(), labels[0, 1:])} | plain
        nearest = min(plain, key=lambda kind: abs(plain[kind] - loss).item())
        has_more = not torch.allclose(plain[nearest], loss, 1e-6) or _leaves(loss) != _leaves(
            logits
        )
        own_loss = nearest if has_more else None
    scale = float((logits / noise).median().detach())
    is_scaled = is_linear and _leaves(logits) == {noise} and torch.allclose(logits, scale * noise)
    is_fused = is_scaled and not own_loss and (scale == 1 or head.bias is None)
    if hook and is_fused:  # the states must also get through in the logits' place
        hook.remove()
        head.forward = lambda states: states
        try:
            is_fused = logits_of(call(network, ids)).shape[-1] == head.in_features
        except RuntimeError:
            is_fused = False
    return {"own_loss": own_loss, "logit_scale": scale if is_fused else None}


def _leaves(result: Tensor) -> set[Tensor]:
    """The tensors that would get a gradient from this one."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")} or {result}


def _names(network: Any) -> tuple[list[str], tuple[tuple[str, str], ...]]:
    """One name for each tensor; and the pairs of a further name that a file needs, and that one."""
    first: dict[Tensor, str] = {}
    copies = []
    for name, tensor in tensors_of(network).items():
        is_tied_on_loading = name in network.all_tied_weights_keys
        if not is_tied_on_loading and first.setdefault(tensor, name) != name:
            copies.append((name, first[tensor]))
    return list(first.values()), tuple(copies)


def _declare(
    network: Any, wider: Any, layers: list[nn.Module], layer_list: str, is_users: bool
) -> Weights:
    """Its weights. The `wider` network has one more token, which shows the vocabulary's axes."""
    tensors, others = tensors_of(network), tensors_of(wider)
    uses = Counter(tensors.values())
    owners = {  # a weight that is used elsewhere too belongs to no one layer
        tensor: f"{layer_list}.{number}"
        for number, layer in enumerate(layers if layer_list else ())
        for tensor, count in Counter(tensors_of(layer).values()).items()
        if count == uses[tensor]
    }
    in_layers = [module for layer in layers for module in layer.modules()]
    projections = {each.weight for each in in_layers if isinstance(each, nn.Linear | Conv1D)}
    head = {*tensors.values()} - {*tensors_of(network.base_model).values()}
    if is_users:  # what the class adds need not be a head
        head &= {*(network.get_output_embeddings() or nn.Module()).parameters()}
    weights = {}
    grown: set[tuple[int, int]] = set()
    for name in _names(network)[0]:
        tensor, shapes = tensors[name], [*zip(tensors[name].shape, others[name].shape, strict=True)]
        axes = tuple(Axis("other" if a == b else "vocabulary", a) for a, b in shapes)
        grown |= {(a, b) for a, b in shapes if a != b}
        optimizer: Any = "matrix" if tensor in projections else "table"
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
            optimizer = "constant"
        elif tensor.ndim < 2:
            optimizer = "vector"
        part: Any = "output" if tensor in head else "body"
        weights[name] = Weight(axes, optimizer, part=part, layer=owners.get(tensor, ""))
    if grown != {(network.config.vocab_size, network.config.vocab_size + 1)}:
        raise ValueError("its tables must have exactly config.vocab_size rows")
    return weights
