"""What a user of `datasets` and the Trainer would write: text to a GPT-2, within a time limit."""

import time
from itertools import chain
from typing import Any

SEQ_LEN, BATCH = 128, 16
_TIMED_STEPS = 40


def train(
    text: str, like: str, out: str, lr: float, seconds: float, may_use_bf16: bool
) -> dict[str, Any]:
    """A model with the config and tokenizer of the folder `like`.

    Its schedule needs a number of steps, which short trials find, along with the faster precision.
    They are not charged.
    """
    began = time.perf_counter()
    import datasets
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(like)

    def pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = tokenizer(batch["text"])["input_ids"]
        ids = list(chain.from_iterable([*each, tokenizer.eos_token_id] for each in encoded))
        rows = [ids[i : i + SEQ_LEN] for i in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]
        return {"input_ids": rows, "labels": rows}

    corpus = datasets.Dataset.from_json(text, cache_dir=f"{out}/cache")
    corpus = corpus.map(pack, batched=True, remove_columns=corpus.column_names)
    prepared = time.perf_counter() - began

    def fit(steps: int, bf16: bool) -> tuple[Any, float]:
        hf.set_seed(0)
        model = hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.from_pretrained(like, use_cache=False)
        )
        arguments = hf.TrainingArguments(
            out,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=lr,
            warmup_steps=steps // 20,
            optim="adamw_torch_fused",
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        result = hf.Trainer(model, arguments, train_dataset=corpus).train()
        return model, result.metrics["train_runtime"]

    trials = {}
    for bf16 in {False, may_use_bf16}:
        fit(5, bf16)
        trials[bf16] = fit(_TIMED_STEPS, bf16)[1] / _TIMED_STEPS
    bf16 = min(trials, key=trials.__getitem__)
    steps = round((seconds - prepared) / trials[bf16])
    model, trained = fit(steps, bf16)
    model.save_pretrained(f"{out}/model")
    return {"lr": lr, "bf16": bf16, "steps": steps, "seconds": round(prepared + trained)}
