"""A bare Ray Train and DeepSpeed script. It writes a file once it has taken its first step."""

import sys
import tempfile
from pathlib import Path
from typing import Any


def work(config: dict[str, Any]) -> None:
    import deepspeed
    import deepspeed.comm.torch
    import torch
    import transformers

    # Else it would spend 40 s on building an op that only inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
    shape = {"n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 512, "vocab_size": 8000}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, use_cache=False))
    if config["compile"]:
        model.compile()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        config={"train_batch_size": 16, "zero_optimization": {"stage": 2}},
    )
    ids = torch.randint(8000, (16, 128))
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    Path(config["mark"]).write_text("stepped")


def main() -> None:
    import ray
    import ray.train.torch

    ray.init(address="local", include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        ray.train.torch.TorchTrainer(
            work,
            train_loop_config={"mark": sys.argv[1], "compile": sys.argv[2] == "true"},
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()


if __name__ == "__main__":
    main()
