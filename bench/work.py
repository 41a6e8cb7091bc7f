"""The work that both sides of a benchmark are given, and how each is started."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BENCH = Path(__file__).resolve().parent
TESSERA = BENCH.parent / "build" / "tessera"

Shape = dict[str, int | bool | str]

QWEN3: Shape = {
    "model_type": "qwen3",
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
BERT: Shape = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, Shape] = {
    "llama-7m": {
        "vocab_size": 4096,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "llama-40m": {
        "vocab_size": 16384,
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "llama-200m": {
        "vocab_size": 16384,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 15,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "llama-400m": {
        "vocab_size": 16384,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "num_hidden_layers": 14,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    },
    # llama-40m with heads of 128.
    "wide-heads": {
        "vocab_size": 16384,
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    # No size here fills whole vectors or tiles.
    "odd-sizes": {
        "vocab_size": 15013,
        "hidden_size": 540,
        "intermediate_size": 1331,
        "num_hidden_layers": 7,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
    },
    # Without dropout, which would deny PyTorch its fused attention on the CPU.
    "gpt2-124m": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "tie_word_embeddings": True,
        "activation_function": "gelu_pytorch_tanh",
        "attn_pdrop": 0,
        "embd_pdrop": 0,
        "resid_pdrop": 0,
    },
    "bert-base": BERT,
    "bert-large": BERT
    | {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    },
    # Each token takes an eighth of the experts, which together are as wide as dense-twin's MLP.
    "experts": QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
    "dense-twin": QWEN3,
    # Qwen3.5-0.8B at half its width and a third of its depth.
    "delta-rule": {
        "model_type": "qwen3_5_text",
        "vocab_size": 16384,
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    # llama-40m's blocks under Qwen2.5's tied vocabulary.
    "qwen-100m": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
    "qwen2.5-1.5b": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "llama3-8b": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 257,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


def write_inputs(model: str, tokens: int, folder: Path) -> tuple[Path, Path]:
    """A config.json for a shape's name or a config's path, and random tokens for it."""
    if model in SHAPES:
        config: dict[str, object] = {"model_type": "llama", "tie_word_embeddings": False}
        config |= {"max_position_embeddings": 8192} if "hidden_size" in SHAPES[model] else {}
        config |= SHAPES[model]
    else:
        config = json.loads(Path(model).read_text())
    (folder / "config.json").write_text(json.dumps(config))
    ids = np.random.default_rng(0).integers(int(str(config["vocab_size"])), size=tokens + 1)
    np.save(folder / "tokens.npy", ids.astype(np.uint32))
    return folder / "config.json", folder / "tokens.npy"


def flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def python_ranks(script: str, ranks: int) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher.append(f"--nproc-per-node={ranks}")
    return [sys.executable, *(launcher if ranks > 1 else []), str(BENCH / script)]


@dataclass
class Finished:
    stdout: str
    stderr: str
    peak_bytes: int  # resident, of the largest process


def run(words: list[str], env: dict[str, str] | None = None) -> Finished:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, env=os.environ | (env or {}), stdout=out, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        result = Finished(out.read(), log.read(), usage.ru_maxrss * 1024)
    if process.returncode:
        sys.exit(f"{' '.join(words)} ended with status {process.returncode}:\n{result.stderr}")
    return result


def threads_per_rank(ranks: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // ranks)
