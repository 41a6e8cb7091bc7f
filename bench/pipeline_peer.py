"""Trains transformers' Llama with torch.distributed.pipelining. Prints its times as JSON.

The layers are dealt out by the times that a block and the head take here, so that the stages are as
even as a user could make them.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import peer
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Stage(torch.nn.Module):
    def __init__(self, model: Any, layers: range, first: bool, last: bool, bf16: bool) -> None:
        super().__init__()
        body, nothing = model.model, torch.nn.Identity()
        self.embedding = body.embed_tokens if first else nothing
        self.rotary = body.rotary_emb
        self.blocks = torch.nn.ModuleList(body.layers[layer] for layer in layers)
        self.head = torch.nn.Sequential(body.norm, model.lm_head) if last else nothing
        self.bf16 = bf16

    def forward(self, inputs: torch.Tensor) -> Any:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bf16):
            hidden = self.embedding(inputs)
            angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
            for block in self.blocks:
                hidden = block(hidden, position_embeddings=angles)  # causal, without a mask
            return self.head(hidden)


def seconds_of(forward: Callable[[], torch.Tensor]) -> float:
    """The least of a few forward and backward passes, of which the first may compile."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        loss = forward()
        torch.autograd.backward(loss)
        if loss.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def head_in_blocks(args: argparse.Namespace, model: Any, loss_of: Loss) -> float:
    """The time of the head and the loss over a block's, as a mean over the ranks."""
    bf16, shape = args.precision == "bf16", (args.micro_batch, args.seq_len)
    hidden = torch.randn(*shape, model.config.hidden_size, device=model.device, requires_grad=True)
    targets = torch.zeros(shape, dtype=torch.long, device=model.device)
    block = Stage(model, range(1), first=False, last=False, bf16=bf16)
    head = Stage(model, range(0), first=False, last=True, bf16=bf16)
    ratio = seconds_of(lambda: loss_of(head(hidden), targets))
    ratio /= seconds_of(lambda: block(hidden).sum())
    model.zero_grad()
    total = torch.tensor(ratio, device=model.device)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def deal(layers: int, parts: int, head: float) -> list[int]:
    """The layers of each part, where the last has the head too."""
    ends = [min(round(part * (layers + head) / parts), layers) for part in range(parts)]
    return [end - start for start, end in itertools.pairwise([*ends, layers])]


def cut(layers: int, ranks: int, chunks: int, head: float) -> list[range]:
    """The layers of each stage. The ranks' loads are evened first, and then each one's chunks."""
    by_rank = [
        deal(count, chunks, head if rank == ranks - 1 else 0)
        for rank, count in enumerate(deal(layers, ranks, head))
    ]
    counts = [by_rank[rank][chunk] for chunk in range(chunks) for rank in range(ranks)]
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def own_stages(args: argparse.Namespace, device: torch.device, loss_of: Loss) -> list[Any]:
    torch.manual_seed(0)
    model = peer.fresh_model(args.model, device).train()
    if model.config.model_type != "llama" or model.config.tie_word_embeddings:
        sys.exit("the peer's pipeline takes a Llama whose embedding is not tied")
    if args.mode == "compiled":
        for block in model.model.layers:
            block.compile()
    rank, ranks, bf16 = dist.get_rank(), dist.get_world_size(), args.precision == "bf16"
    head = head_in_blocks(args, model, loss_of)
    layers = cut(len(model.model.layers), ranks, args.chunks, head)
    count = len(layers)
    return [
        PipelineStage(Stage(model, layers[i], i == 0, i == count - 1, bf16), i, count, device)
        for i in range(rank, count, ranks)
    ]


def clip(parameters: list[torch.nn.Parameter]) -> None:
    """By the norm over all the stages."""
    squares = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]) ** 2
    dist.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())


def train(args: argparse.Namespace) -> list[float]:
    device = peer.join(args.device)
    loss_of = torch.compile(peer.mean_loss) if args.mode == "compiled" else peer.mean_loss
    stages = own_stages(args, device, loss_of)
    micro_batches = args.global_batch // args.micro_batch
    schedule = (
        Schedule1F1B(stages[0], micro_batches, loss_of)
        if args.chunks == 1
        else ScheduleInterleaved1F1B(stages, micro_batches, loss_of)
    )
    parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
    optimizer = peer.adamw(parameters)

    def step(batch: torch.Tensor) -> None:
        inputs = [batch[:, :-1].contiguous()] if stages[0].is_first else []
        targets = batch[:, 1:].contiguous() if stages[-1].is_last else None
        schedule.step(*inputs, target=targets, return_outputs=False)
        clip(parameters)
        optimizer.step()
        optimizer.zero_grad()

    return peer.time_steps(args, peer.token_rows(args, device), step)


if __name__ == "__main__":
    own_flags = argparse.ArgumentParser(description=__doc__)
    own_flags.add_argument("--chunks", type=int, required=True)
    peer.main(own_flags, train)
