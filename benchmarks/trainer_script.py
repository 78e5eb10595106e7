"""What a user of `datasets` and the Trainer would write: text to a GPT-2, within a time limit."""

import time
from itertools import chain
from typing import Any

SEQ_LEN, BATCH = 128, 16
_TRIAL_SECONDS = 10
_WARM_UP_SHARE = 0.05


def train(
    text: str, like: str, out: str, lr: float, seconds: float, may_use_bf16: bool
) -> dict[str, Any]:
    """Train a model with the config and tokenizer of the folder `like`.

    Its warm-up and linear decay follow the clock, since a shared machine's speed drifts. Short
    trials find the faster precision, and are not charged.
    """
    began = time.perf_counter()
    import datasets
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(like)

    def pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = tokenizer(batch["text"])["input_ids"]
        ids = list(chain.from_iterable([*each, tokenizer.eos_token_id] for each in encoded))
        rows = [ids[i : i + SEQ_LEN] for i in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]
        return {"input_ids": rows, "labels": rows}

    corpus = datasets.Dataset.from_json(text, cache_dir=f"{out}/cache")
    corpus = corpus.map(pack, batched=True, remove_columns=corpus.column_names)
    prepared = time.perf_counter() - began

    def fit(limit: float, bf16: bool) -> tuple[Any, int]:
        start = time.perf_counter()

        def share(_: int = 0) -> float:
            spent = (time.perf_counter() - start) / limit
            return max(0, min(spent / _WARM_UP_SHARE, (1 - spent) / (1 - _WARM_UP_SHARE)))

        class Timed(transformers.Trainer):
            def create_scheduler(self, *_: Any, **__: Any) -> Any:
                self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share)
                return self.lr_scheduler

        class Stop(transformers.TrainerCallback):
            def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
                control.should_training_stop = not share()

        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(like, use_cache=False)
        )
        arguments = transformers.TrainingArguments(
            out,
            max_steps=10**9,
            per_device_train_batch_size=BATCH,
            learning_rate=lr,
            optim="adamw_torch_fused",
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        result = Timed(model, arguments, train_dataset=corpus, callbacks=[Stop()]).train()
        return model, result.global_step

    def trial_steps(bf16: bool) -> int:
        fit(1, bf16)  # else the first trial pays for the imports
        return fit(_TRIAL_SECONDS, bf16)[1]

    bf16 = may_use_bf16 and trial_steps(False) < trial_steps(True)
    resumed = time.perf_counter()
    model, steps = fit(seconds - prepared, bf16)
    trained = time.perf_counter() - resumed
    model.save_pretrained(f"{out}/model")
    return {"lr": lr, "bf16": bf16, "steps": steps, "seconds": round(prepared + trained)}
