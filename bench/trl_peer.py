"""What the peers that use TRL's trainers share."""

import argparse
import os
import time
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

RANKS = int(os.environ.get("WORLD_SIZE", "1"))


class Clock(TrainerCallback):
    """A step runs from the end of the one before, as Tessera's does."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    on_train_begin = on_step_end


def settings(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    """TRL would recompute by default."""
    return {
        "output_dir": folder,
        "use_cpu": args.device == "cpu",
        "bf16": args.precision == "bf16",
        "max_length": args.seq_len,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": args.micro_batch,
        "gradient_accumulation_steps": args.global_batch // (args.micro_batch * RANKS),
        "max_steps": args.steps,
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def time_steps(args: argparse.Namespace, trainer: Any) -> list[float]:
    clock = Clock(args.device)
    trainer.add_callback(clock)
    trainer.remove_callback(PrinterCallback)
    assert len(trainer.train_dataset) == args.steps * args.global_batch
    assert trainer.accelerator.num_processes == RANKS
    torch.set_num_threads(args.threads)  # Accelerate chooses its own on several ranks
    trainer.train()
    return [end - start for start, end in zip(clock.marks, clock.marks[1:], strict=False)]
