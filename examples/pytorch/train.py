"""Fits a small network to random batches. It saves, and resumes from RELUME_CHECKPOINT."""

import hashlib
import os
import time
from pathlib import Path

import torch
from torch import distributed, nn

STEPS = 400
SAVE_EVERY = 20


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(1000 * step + rank))
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def main() -> None:
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    print(f"rank {rank} has pid {os.getpid()}\n", end="", flush=True)
    torch.manual_seed(1)
    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters())
    done = 0
    if path := os.environ.get("RELUME_CHECKPOINT"):
        state = torch.load(path)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]

    shared = nn.parallel.DistributedDataParallel(network)
    Path("checkpoints").mkdir(exist_ok=True)
    for step in range(done + 1, STEPS + 1):
        inputs, targets = batch(step, rank)
        loss = (shared(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # A real step takes longer.
        time.sleep(0.02)
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
            if step % SAVE_EVERY == 0:
                state = {"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, f"checkpoints/ckpt_{step}.pt")

    if rank == 0:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in network.parameters())
        Path("weights.sha256").write_text(hashlib.sha256(weights).hexdigest() + "\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
