"""Has PyTorch, Transformers and Orbax write the checkpoints beside this file. Run it in an empty folder."""

import shutil
from pathlib import Path

import numpy
import orbax.checkpoint
import torch
import torch.distributed.checkpoint
import transformers


def write_torch() -> None:
    state = {"step": 7, "model": torch.nn.Linear(2, 2).state_dict()}
    Path("torch").mkdir()
    torch.save(state, "torch/ckpt_7.pt")
    writer = torch.distributed.checkpoint.FileSystemWriter("torch-dcp/step-7", thread_count=2)
    torch.distributed.checkpoint.save(state, storage_writer=writer, no_dist=True)


def write_huggingface() -> None:
    config = transformers.GPT2Config(vocab_size=2, n_positions=2, n_embd=2, n_layer=0, n_head=1)
    arguments = transformers.TrainingArguments("huggingface", max_steps=7, save_steps=7, report_to="none")
    rows = [{"input_ids": [0, 1], "labels": [0, 1]}] * 8
    model = transformers.GPT2LMHeadModel(config)  # type: ignore[no-untyped-call, unused-ignore]
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def write_orbax() -> None:
    with orbax.checkpoint.CheckpointManager(Path("orbax").absolute()) as manager:
        weights = numpy.random.default_rng(1).random(400)
        manager.save(7, args=orbax.checkpoint.args.StandardSave({"weights": weights}))
    shutil.rmtree("orbax/metadata", ignore_errors=True)
    # Each holds the absolute path that it was written at.
    for mark in Path("orbax").rglob("commit_success.txt"):
        mark.write_text("committed\n")


if __name__ == "__main__":
    write_torch()
    write_huggingface()
    write_orbax()
