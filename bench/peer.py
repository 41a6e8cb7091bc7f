"""Trains with transformers and PyTorch, under FSDP2 on several ranks. Prints its times as JSON."""

import argparse
import json
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM


def with_lora(model: Any, rank: int, bf16: bool) -> Any:
    """PEFT keeps its adapters in fp32. A frozen model is cast once, unless FSDP casts it."""
    from peft import LoraConfig, get_peft_model

    if bf16 and not dist.is_initialized():
        model = model.to(torch.bfloat16)
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


def fresh_model(config: str, device: torch.device, experts: str = "eager") -> Any:
    with device:
        return AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            AutoConfig.from_pretrained(config),
            dtype=torch.float32,
            attn_implementation="sdpa",
            experts_implementation=experts,
        )


def wrap(model: Any, precision: str = "fp32", mode: str = "eager", lora_rank: int = 0) -> Any:
    """Masters, gradients and their reduction are fp32, as in Tessera."""
    bf16 = precision == "bf16"
    if lora_rank:
        model = with_lora(model, lora_rank, bf16)
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    if mode == "compiled":
        for block in blocks:
            block.compile()
    if dist.is_initialized():
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
        for unit in [*blocks, model]:
            fully_shard(unit, mp_policy=policy)
    return model.train()


def join(kind: str) -> torch.device:
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    return device


def mean_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def adamw(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 3e-4, (0.9, 0.95), fused=True)


def token_rows(args: argparse.Namespace, device: torch.device) -> torch.Tensor:
    """Each has the inputs and one token more."""
    tokens = torch.from_numpy(np.load(args.data).astype(np.int64)).to(device)
    return tokens.unfold(0, args.seq_len + 1, args.seq_len)


def time_steps(
    args: argparse.Namespace, samples: torch.Tensor, step: Callable[[torch.Tensor], None]
) -> list[float]:
    """`step` takes a global batch of the samples."""
    seconds = []
    for batch in torch.split(samples, args.global_batch)[: args.steps]:
        start = time.perf_counter()
        step(batch)
        if samples.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def fit(
    args: argparse.Namespace,
    model: Any,
    samples: torch.Tensor,
    loss_of: Callable[[torch.Tensor], torch.Tensor],
) -> list[float]:
    """`loss_of` takes a micro-batch of the samples."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    casts = args.precision == "bf16" and ranks == 1
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = adamw(trained)

    def step(batch: torch.Tensor) -> None:
        parts = torch.split(batch[rank::ranks], args.micro_batch)
        for rows in parts:
            with torch.autocast(samples.device.type, torch.bfloat16, enabled=casts):
                loss = loss_of(rows)
            torch.autograd.backward(loss / len(parts))
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return time_steps(args, samples, step)


def train(args: argparse.Namespace) -> list[float]:
    device = join(args.device)
    model = wrap(
        fresh_model(args.model, device, args.experts), args.precision, args.mode, args.lora_rank
    )
    mean = torch.compile(mean_loss) if args.mode == "compiled" else mean_loss

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return mean(model(rows[:, :-1], use_cache=False).logits, rows[:, 1:])

    return fit(args, model, token_rows(args, device), loss_of)


def main(
    parser: argparse.ArgumentParser, trainer: Callable[[argparse.Namespace], list[float]]
) -> None:
    """Adds the flags that throughput.py gives every peer."""
    for name in ("model", "data", "device", "precision", "mode", "experts"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("seq-len", "global-batch", "micro-batch", "steps", "threads", "lora-rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    seconds = trainer(args)
    ended = time.time()
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"step_seconds": seconds, "ended": ended}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), train)
