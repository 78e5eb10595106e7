"""A Trainer script for a classifier. It writes a file once it has taken its first step."""

import sys
import tempfile
from pathlib import Path
from typing import Any


def main(name: str, file: str, mark: str) -> None:
    import datasets
    import transformers

    class Mark(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            Path(mark).write_text("stepped")

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        examples = datasets.Dataset.from_json(file, cache_dir=folder)
        examples = examples.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
        arguments = transformers.TrainingArguments(
            folder, max_steps=1, per_device_train_batch_size=16, save_strategy="no", report_to=[]
        )
        transformers.Trainer(
            model, arguments, train_dataset=examples, processing_class=tokenizer, callbacks=[Mark()]
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
