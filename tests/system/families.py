"""One entry for each family that test_family_grid.py holds against transformers.

An entry turns on every unusual setting, with values that show within 19 positions.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import expert_reference
import reference
from peft_reference import make_adapter, with_adapter
from product import Run, tessera
from tokenizers import Tokenizer, decoders, models

# The padding token is a common one in the data, and a tensor rank has rows on both sides of it.
COMMON = {"vocab_size": 131, "hidden_size": 64, "intermediate_size": 101, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
COMMON |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 67}
EVERY_AXIS = {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2, "recompute": "full"}
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 7, "sliding_window": 5, "attention_bias": True}
GEMMA |= {"final_logit_softcapping": 3.0, "rms_norm_eps": 1e-3}
QWEN3_5 = {"head_dim": 24, "attention_bias": True, "rms_norm_eps": 1e-3}
QWEN3_5 |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7}
# The coefficient is large enough for the balance loss to show in the gradient's norm.
ROUTED = {"num_experts_per_tok": 3, "router_aux_loss_coef": 0.7, "intermediate_size": 37}
QWEN_MOE = ROUTED | {"num_experts": 12, "moe_intermediate_size": 21}
QWEN_MOE |= {"use_sliding_window": True, "sliding_window": 5}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 24, "sliding_window": 5}
GEMMA4 |= {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0, "rms_norm_eps": 1e-3}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4 |= {"layer_types": [SLIDING, FULL, FULL]}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 19, "attention_bias": True}
LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "rope_theta": 50.0, "rms_norm_eps": 1e-3}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21}


@dataclass
class Entry:
    config: dict  # over COMMON; the entry's name is the model_type unless this has one
    train: Callable = reference.train  # from train's flags and a model to a Trajectory
    lora: dict = field(default_factory=dict)  # for PEFT's LoraConfig


GRID = {
    "qwen3_5_text": Entry(
        QWEN3_5
        | {"full_attention_interval": 2, "max_position_embeddings": 32}
        | {"rope_parameters": YARN | {"rope_theta": 50.0, "mrope_section": [1, 1, 1]}}
    ),
    "qwen3_5_moe_text": Entry(
        QWEN3_5
        | {"layer_types": [FULL, "linear_attention", "linear_attention"]}
        | {"partial_rotary_factor": 0.5, "tie_word_embeddings": True}
        | {"num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
        | {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 22},
        expert_reference.train,
    ),
    "gemma2": Entry(GEMMA | {"attn_logit_softcapping": 2.0, "rope_theta": 50.0}),
    "gemma3_text": Entry(
        GEMMA
        | {"sliding_window_pattern": 2, "hidden_activation": "gelu", "attn_logit_softcapping": 2.0}
        | {"rope_theta": 300.0, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    ),
    "gemma4_text": Entry(GEMMA4 | {"attention_bias": True}),
    "gemma4_text with experts": Entry(
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
    ),
    "gemma4_text with layer inputs": Entry(
        GEMMA4
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 137}
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "attention_k_eq_v": False},
    ),
    "gemma4_unified_text": Entry(
        GEMMA4
        | {"model_type": "gemma4_unified_text", "attention_bias": True, "rope_theta": 50.0}
        | {"num_kv_shared_layers": 1, "use_double_wide_mlp": True}
    ),
    "phi3": Entry(
        {"partial_rotary_factor": 0.5, "sliding_window": 7, "max_position_embeddings": 64}
        | {"original_max_position_embeddings": 12, "rope_theta": 50.0}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.2, 1.5, 2.0],
                "long_factor": [2.0, 3.0, 5.0, 8.0],
            }
        }
    ),
    "olmo2": Entry({"attention_bias": True, "head_dim": 24, "tie_word_embeddings": True}),
    "olmo3": Entry(
        {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 5}
        | {"rope_theta": 50.0, "rope_scaling": YARN, "max_position_embeddings": 32}
    ),
    "smollm3": Entry(
        BIASES | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}
    ),
    "granite": Entry(
        BIASES
        | {"embedding_multiplier": 5.0, "residual_multiplier": 0.4}
        | {"attention_multiplier": 0.6, "logits_scaling": 1.7}
    ),
    "mixtral": Entry(
        ROUTED | {"num_local_experts": 5, "sliding_window": 7, "head_dim": 24},
        expert_reference.train,
    ),
    "qwen2_moe": Entry(
        QWEN_MOE
        | {"shared_expert_intermediate_size": 27, "max_window_layers": 2}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2},
        expert_reference.train,
    ),
    "qwen3_moe": Entry(
        QWEN_MOE
        | {"norm_topk_prob": True, "mlp_only_layers": [1], "attention_bias": True, "head_dim": 24},
        expert_reference.train,
    ),
    "olmoe": Entry(
        ROUTED | {"num_experts": 35, "clip_qkv": 1.5, "attention_bias": True},
        expert_reference.train,
    ),
    "gpt_oss": Entry(
        ROUTED | {"num_local_experts": 6, "sliding_window": 5, "head_dim": 24},
        expert_reference.train,
    ),
    "deepseek_v3": Entry(
        LATENT
        | {"q_lora_rank": 77, "v_head_dim": 14, "first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
        | {"rope_scaling": YARN | {"mscale": 0.6, "mscale_all_dim": 1.3}}
        | {"max_position_embeddings": 32}
    ),
    "moonlight": Entry(
        LATENT
        | {"model_type": "deepseek_v3", "q_lora_rank": None, "v_head_dim": 22}
        | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "num_hidden_layers": 2}
        | {"rope_interleave": False, "norm_topk_prob": False}
    ),
}


def config_of(name):
    return copy.deepcopy({"model_type": name} | COMMON | GRID[name].config)


def write_letters(path):
    """A tokenizer with a letter for each id. Gives the letters."""
    letters = [chr(0x100 + i) for i in range(COMMON["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path))
    return letters


class Case:
    """An entry's model with every tensor jittered, and what transformers makes of training it.
    A `config` takes the place of the entry's."""

    def __init__(self, name, job, folder, config=None):
        self.entry = GRID[name]
        self.folders = (folder / str(number) for number in itertools.count())
        self.model = reference.make_model(next(self.folders), base=config or config_of(name))
        short = {"steps": 4, "warmup_steps": 1, "seq_len": 19, "lr": 1e-3, "min_lr": 1e-4}
        # With the usual epsilon, AdamW turns the rounding of a gradient near 0 into a whole step.
        self.options = job | short | {"model": self.model, "eps": 1e-6}

    def load(self, folder=None):
        return reference.load(folder or self.model, attn_implementation="eager")

    def run(self, **changes):
        return Run(next(self.folders), **self.options | changes)

    def export(self, run, **flags):
        folder = next(self.folders)
        tessera("export", run.folder, out=folder, dtype="fp32", **flags)
        return folder

    @functools.cached_property
    def wanted(self):
        return self.entry.train(self.options, self.load())

    @functools.cached_property
    def adapter(self):
        return make_adapter(next(self.folders), self.model, **self.entry.lora)

    @functools.cached_property
    def wanted_with_adapter(self):
        return self.entry.train(self.options, with_adapter(self.load(), self.adapter, True))
