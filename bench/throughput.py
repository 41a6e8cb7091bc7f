"""Runs Tessera and PyTorch in turn on the same work, and prints the ratio of their tokens/s.

A first round tries each of PyTorch's settings; later rounds alternate Tessera with the best one.
A figure is the median of all of a side's steps, each run's first step aside. Start-up is the
time from launch to the end of step 1, less a step. Flags after `--` go to Tessera.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import card_memory
import work

# Keeps glibc from handing large blocks back to the kernel after every use.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}

# What holds Tessera, PyTorch's own kernels, its oneDNN and its MKL to each class of processor.
ISA_VARIABLES = (
    "TESSERA_MAX_CPU_ISA",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
)
ISA_LIMITS = {
    "avx2": ("avx2", "avx2", "AVX2", "AVX2"),
    "avx512_core": ("avx512_core", "avx512", "AVX512_CORE", "AVX512"),
    "avx512_core_bf16": ("avx512_core_bf16", "avx512", "AVX512_CORE_BF16", "AVX512_E3"),
}


def step_size(args: argparse.Namespace) -> int:
    """In the benchmark's unit: tokens, or whatever a sample is."""
    return int(args.global_batch * (args.seq_len if args.unit == "tokens" else 1))


def rate(args: argparse.Namespace, step_seconds: float) -> str:
    return f"{step_size(args) / step_seconds:.{0 if args.unit == 'tokens' else 3}f} {args.unit}/s"


@dataclass
class Side:
    name: str
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    metrics: Path | None = None  # where Tessera leaves its times
    seconds: list[float] = field(default_factory=list)
    start_ups: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # of a rank: on its GPU if it has one
    rank_flops: float = 0  # of a step

    def measure(self, args: argparse.Namespace) -> None:
        began = time.time()
        with card_memory.sampled(args.device == "cuda") as used:
            run = work.run(self.words, self.env)
        if self.metrics:
            lines = [json.loads(line) for line in self.metrics.read_text().splitlines()]
            seconds = [line["step_seconds"] for line in lines]
            ended = self.metrics.stat().st_mtime
            self.rank_flops = 1e12 * lines[-1]["tflops_per_rank"] * seconds[-1]
        else:
            result = json.loads(next(s for s in run.stdout.splitlines() if s.startswith("{")))
            seconds, ended = result["step_seconds"], result["ended"]
        step, peak = statistics.median(seconds[1:]), max(used, default=run.peak_bytes)
        self.seconds += seconds[1:]
        self.start_ups.append(ended - sum(seconds[1:]) - step - began)
        self.peak_bytes = max(self.peak_bytes, peak)
        print(
            f"  {self.name:<60}{rate(args, step):>17}, {peak >> 20:>6} MiB at most,"
            f" start-up {self.start_ups[-1]:.1f} s",
            flush=True,
        )

    def median(self) -> float:
        return statistics.median(self.seconds)


def peer_precisions(device: str) -> list[str]:
    """Without bf16 instructions PyTorch's bf16 is many times slower than its fp32. With them,
    either may be the faster."""
    if device == "cuda":
        return ["bf16"]
    allowed = os.environ.get("TESSERA_MAX_CPU_ISA") not in ("avx2", "avx512_core")
    return ["bf16", "fp32"] if allowed and "bf16" in Path("/proc/cpuinfo").read_text() else ["fp32"]


def peers(
    args: argparse.Namespace, title: str, command: list[str], has_experts: bool
) -> list[Side]:
    allocators: dict[str, dict[str, str]] = {"default": {}}
    if args.device == "cpu":
        allocators["tuned"] = TUNED_ALLOCATOR
    precisions = args.peer_precision or peer_precisions(args.device)
    device = args.peer_device or args.device
    ways = {", grouped": "grouped_mm", ", looped": "eager"} if has_experts else {"": "eager"}
    settings = itertools.product(precisions, args.peer_mode, ways, allocators)
    return [
        Side(
            f"{title} {precision} {mode}{way}, {allocator} allocator",
            command + work.flags(device=device, precision=precision, mode=mode, experts=ways[way]),
            allocators[allocator],
        )
        for precision, mode, way, allocator in settings
        if mode != "none"
    ]


def shared_flags(
    args: argparse.Namespace, model: str, folder: Path, data: Path | None = None
) -> list[str]:
    """Writes the model's configuration and the tokens, and gives the flags that both sides take."""
    config, tokens = work.write_inputs(model, args.steps * args.global_batch * args.seq_len, folder)
    return work.flags(
        model=config,
        data=data or tokens,
        seq_len=args.seq_len,
        global_batch=args.global_batch,
        micro_batch=args.micro_batch,
        steps=args.steps,
        threads=work.threads_per_rank(args.ranks),
        lora_rank=args.lora_rank,
    )


def own_side(args: argparse.Namespace, title: str, flags: list[str], folder: Path) -> Side:
    own = work.flags(
        device=args.device, out=folder / "run", nproc=args.ranks, save_mode="off", shuffle="off"
    )
    words = [str(args.tessera), "train", *flags, *own, *args.flags]
    return Side(title, words, metrics=folder / "run" / "metrics.jsonl")


def sides(args: argparse.Namespace, model: str, folder: Path) -> tuple[Side, list[Side]]:
    """Tessera on the model, and PyTorch with each of its settings."""
    shared = shared_flags(args, model, folder)
    title = "FSDP2" if args.ranks > 1 else "PyTorch"
    title += " with PEFT" if args.lora_rank else ""
    command = work.python_ranks("peer.py", args.ranks) + shared
    has_experts = "num_experts_per_tok" in json.loads((folder / "config.json").read_text())
    return own_side(args, "Tessera bf16", shared, folder), peers(args, title, command, has_experts)


def in_precision(side: Side, precision: str) -> Side:
    flags = [] if precision == "bf16" else work.flags(precision=precision)
    return Side(f"Tessera {precision}", side.words + flags, metrics=side.metrics)


def compare(
    args: argparse.Namespace, own: list[Side], candidates: list[Side], shows_all: bool = False
) -> None:
    """The best of Tessera's settings, or all of them, beside the best of the peer's."""
    print(
        f"{args.model} on {args.ranks} {args.device} rank(s), {step_size(args)} {args.unit} a step"
    )
    for side in [*own, *candidates]:
        side.measure(args)
    shown = own if shows_all else [min(own, key=Side.median)]
    best = [min(candidates, key=Side.median)] if candidates else []
    for side in [*shown, *best] * (args.rounds - 1):
        side.measure(args)
    for ours in shown:
        summarise(args, ours, best)


def summarise(args: argparse.Namespace, ours: Side, best: list[Side]) -> None:
    start_up = statistics.median(ours.start_ups)
    print(f"{ours.name} {rate(args, ours.median())}; start-up {start_up:.2f} s")
    for peer in best:
        print(
            f"{peer.name} {rate(args, peer.median())}; "
            f"ratio {peer.median() / ours.median():.2f}; "
            f"Tessera's memory {ours.peak_bytes / peer.peak_bytes:.2f} of its"
        )
    ceiling = args.tessera.parent / "ceiling"
    if args.device == "cpu" and ceiling.exists():
        limit = float(work.run([str(ceiling)]).stdout)
        share = args.ranks * ours.rank_flops / ours.median() / (limit * 1e9)
        print(f"Tessera's model FLOPs are {share:.0%} of the cores' {limit:.0f} GFLOP/s")


def parse(parser: argparse.ArgumentParser, **defaults: object) -> argparse.Namespace:
    """Adds the flags that say how each side runs."""
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--global-batch", type=int, default=4)
    parser.add_argument("--micro-batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lora-rank", type=int, default=0, help="train LoRA, beside PEFT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tessera", type=Path, default=work.TESSERA)
    modes = ["eager", "compiled"]
    parser.add_argument("--peer-mode", nargs="+", choices=[*modes, "none"], default=modes)
    parser.add_argument("--peer-precision", nargs="+", choices=["bf16", "fp32"])
    parser.add_argument("--peer-device", choices=["cpu", "cuda"], help="if not --device")
    parser.add_argument("--max-isa", choices=ISA_LIMITS, help="stand for an older processor")
    parser.add_argument("flags", nargs="*", help="more of Tessera's, after --")
    parser.set_defaults(**{"unit": "tokens"} | defaults)
    args = parser.parse_args()
    if args.steps < 2 or args.global_batch % args.ranks:
        parser.error("it takes two steps or more, and a --global-batch that divides over --ranks")
    if args.max_isa:
        os.environ.update(zip(ISA_VARIABLES, ISA_LIMITS[args.max_isa], strict=True))
    return args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-40m", help="a shape's name, or a config.json")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["bf16", "fp8"],
        default=["bf16"],
        help="Tessera's; each is a side",
    )
    args = parse(parser)
    with tempfile.TemporaryDirectory() as folder:
        ours, candidates = sides(args, args.model, Path(folder))
        own = [in_precision(ours, precision) for precision in args.precision]
        compare(args, own, candidates, shows_all=True)


if __name__ == "__main__":
    main()
