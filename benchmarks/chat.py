"""Target tokens a second of `lacuna finetune chat`, beside TRL's `SFTTrainer`.

Run it as `python -m benchmarks.chat MODEL FILE [KEY=VALUE…]`. After a step to warm up, each side
takes one pass's steps, with the same model, conversations, template, longest length and precision.
The sides take turns, so that a busy machine slows them alike. A target is a token of the
assistant's. TRL's defaults also learn from the user's tokens, which do not count here.
"""

import argparse
import json
import math
import tempfile
from collections import deque
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import machine, sides, speed
from data_prep.tokenizer.chat import CHATML
from pipeline.launch.capacity import ALLOCATOR
from pipeline.recipe.schema import Recipe
from pipeline.resolve import chat, defaults, task
from pipeline.resolve.run import ResolvedRun
from pipeline.run import log
from pipeline.run.folder import RunFolder
from pipeline.stages.run import settle
from training.data.order import Rows
from training.distributed.precision import choose_precision
from training.export.locate import located

_MARKED_CHATML = CHATML.replace(
    " + message['content'] + '<|im_end|>\\n' }}",
    " }}{% set said = message['content'] + '<|im_end|>' %}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ said }}{% endgeneration %}{% else %}{{ said }}{% endif %}{{ '\\n' }}",
)
"""It writes the same text. TRL needs the marks to find the assistant's tokens."""


def trl(recipe: Recipe, pipe: Connection, options: dict[str, Any]) -> None:
    """A side whose every step reports its `targets`, and the `steps` of a pass."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    run, turns, name = RunFolder.at(recipe.out), sides.Turns(pipe), str(recipe.model.init)
    model = transformers.AutoModelForCausalLM.from_pretrained(located(name), dtype="float32")
    model.resize_token_embeddings(recipe.architecture(run.manifest.vocabulary).vocab_size)
    encoder, length = chat.encoder_of(name, recipe.data), recipe.data.seq_len
    conversations = [each.label for each in encoder.encode(task.read(recipe).train).examples]
    targets_of = {  # TRL's ids must be among these
        tuple(ids[:length].tolist()): int(is_target[:length].sum())
        for ids, is_target in map(encoder.chat.encode, conversations)
    }
    settings = SFTConfig(
        run / "trl",
        max_length=length,
        bf16=recipe.train.precision == "bf16",  # it would be emulated where it is not chosen
        use_cpu=machine.device().type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.tokenizer)
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.replace(CHATML, _MARKED_CHATML)
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=datasets.Dataset.from_dict({"messages": conversations}),
        processing_class=tokenizer,
    )
    collate, counts = trainer.data_collator, deque[int]()

    def counting(rows: list[dict[str, Any]]) -> Any:
        ends = ((row["input_ids"], np.cumsum(row.get("seq_lengths", [length]))) for row in rows)
        parts = (part for ids, at in ends for part in np.split(np.array(ids), at)[:-1])
        counts.append(sum(targets_of[tuple(part.tolist())] for part in parts))
        return collate(rows)

    class EachStep(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            targets = counts.popleft()
            turns.next({"targets": targets, "steps": state.max_steps // state.num_train_epochs})

    trainer.data_collator = counting
    trainer.add_callback(EachStep())
    trainer.train()


PEERS: dict[str, dict[str, Any]] = {
    "defaults": {},
    # It joins a batch's rows into one, whose attention is slow without FlashAttention.
    "packing": {
        "packing": True,
        "per_device_train_batch_size": 1,
        "assistant_only_loss": True,
        "activation_checkpointing": False,
    },
}


def measure(recipe: Recipe) -> dict[str, Any]:
    run, size = RunFolder.at(recipe.out), recipe.train.batch_size
    rows = Rows(run.shards, run.manifest, None, recipe.seed)

    def our_targets(step: int) -> int:
        return sum(int(rows.train((step - 1) * size + n)["is_target"].sum()) for n in range(size))

    started = {"lacuna": (sides.lacuna, ALLOCATOR)} | {
        name: (partial(trl, options=options), {} if name == "defaults" else ALLOCATOR)
        for name, options in PEERS.items()
    }
    with ExitStack() as stack:
        pipes = {
            name: stack.enter_context(speed.running(side, recipe, environment))
            for name, (side, environment) in started.items()
        }
        ours = math.ceil(rows.per_pass / size)
        steps = {name: pipe.recv().record.get("steps", ours) for name, pipe in pipes.items()}
        seconds, targets = dict.fromkeys(pipes, 0.0), dict.fromkeys(pipes, 0)
        order = sorted((n / steps[side], side) for side in pipes for n in range(steps[side]))
        for _, name in order:
            turn = speed.step(pipes[name])
            seconds[name] += turn.seconds
            is_ours = name == "lacuna"
            targets[name] += our_targets(turn.record["step"]) if is_ours else turn.record["targets"]
    rates = {name: targets[name] / seconds[name] for name in pipes}
    return {
        "precision": recipe.train.precision,
        "targets": targets,
        "targets_per_s": {name: round(rate) for name, rate in rates.items()},
        "speed_ratio": {name: round(rates["lacuna"] / rates[name], 2) for name in PEERS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("keys", nargs="*", help="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        keys = [f"model.init={arguments.model}", f"data.train={arguments.file}", f"out={out}"]
        keys += ["data.holdout=0", f"train.precision={choose_precision('auto', machine.device())}"]
        resolved = ResolvedRun(defaults.derive(defaults.task_tree("chat", keys + arguments.keys)))
        with log.silenced():  # which also takes the output back from the run's log
            settle(resolved)
        print(json.dumps(measure(resolved.recipe)))


if __name__ == "__main__":
    main()
