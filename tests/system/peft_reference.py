"""The independent reference for adapters: PEFT on transformers, and bitsandbytes for NF4."""

import functools
import itertools
import warnings

import model_files
import numpy as np
import reference
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from product import Run, tessera
from transformers.pytorch_utils import Conv1D

NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
SIZES = {"vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 101, "num_key_value_heads": 2}
MODELS = {
    "llama": GATED | {"model_type": "llama"},
    "qwen2": GATED | {"model_type": "qwen2", "tie_word_embeddings": True, "intermediate_size": 192},
    "qwen3": GATED | {"model_type": "qwen3", "head_dim": 24},
    "gpt2": SIZES | NO_DROPOUT | {"model_type": "gpt2", "n_inner": 101, "n_positions": 40},
    "gpt_neox": SIZES | {"model_type": "gpt_neox", "intermediate_size": 101},
    # No row is whole NF4 blocks, and the feed-forward's matrices end within one.
    "odd": GATED | {"model_type": "llama", "hidden_size": 40},
}
EXPERTS = GATED | {"hidden_size": 40, "num_hidden_layers": 2, "num_experts_per_tok": 2}
NARROW = EXPERTS | {"intermediate_size": 21}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 21}
MODELS |= {
    "mixtral": NARROW | {"model_type": "mixtral", "num_local_experts": 4},
    "gpt_oss": NARROW | {"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 8},
    "qwen3_moe": QWEN_EXPERTS | {"model_type": "qwen3_moe"},
    "qwen3_5_moe": QWEN_EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 27, "head_dim": 16}
    | {"layer_types": ["full_attention"] * 2},
    "gemma4": QWEN_EXPERTS
    | {"model_type": "gemma4_text", "enable_moe_block": True, "top_k_experts": 2}
    | {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    # A dense layer, a shared expert and routed ones all have a down_proj.
    "qwen2_moe": QWEN_EXPERTS
    | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 27}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
}
SHORT = {"steps": 4, "warmup_steps": 1, "seq_len": 19, "lr": 2e-3, "min_lr": 2e-4}


def make_adapter(folder, base, vocabulary=None, **config):
    """Every tensor that trains is moved from where it began, so that each shows in the logits."""
    torch.manual_seed(1)
    model = reference.load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    settings = {"r": 6, "lora_alpha": 15, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        model = get_peft_model(model, LoraConfig(**settings | config))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return folder


def with_adapter(model, folder, trainable=False):
    """Fails where PEFT finds a key missing, or one that it does not know."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = PeftModel.from_pretrained(model, folder, is_trainable=trainable)
    said = [str(one.message) for one in caught]
    assert not [text for text in said if "missing" in text or "Unexpected" in text], said
    return adapted


def round_to_nf4(model, only=lambda name: True):
    """Gives the blocks' matrices the values that bitsandbytes computes with."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D)
        if is_linear and module is not model.get_output_embeddings() and only(name):
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), quant_type="nf4")))
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and only(name):
            stack.data.copy_(dequantize_4bit(*quantize_4bit(stack.data, quant_type="nf4")))
    return model


def assert_same_logits(got, wanted, tolerance=1e-4):
    got, wanted = model_files.logits(got), model_files.logits(wanted)
    assert (got - wanted).norm() < tolerance * wanted.norm()


class Bases:
    """The models by name, each made once, and short runs on them."""

    def __init__(self, job, folders):
        self.job, self.folders = job, folders
        self.numbers = itertools.count()

    def new_folder(self):
        return self.folders.mktemp("tuned") / str(next(self.numbers))

    @functools.cache  # noqa: B019
    def model(self, name):
        return reference.make_model(self.new_folder(), base=MODELS[name])

    @functools.cache  # noqa: B019
    def adapter(self, name):
        return make_adapter(self.new_folder(), self.model(name))

    def run(self, name, **flags):
        return Run(self.new_folder(), **self.job | SHORT | {"model": self.model(name)} | flags)

    @functools.cache  # noqa: B019
    def wanted(self, name, nf4=False):
        """What PEFT makes of training adapter() on."""
        base = reference.load(self.model(name))
        model = with_adapter(round_to_nf4(base) if nf4 else base, self.adapter(name), True)
        return reference.train(self.run(name).options, model)

    def export(self, source, **flags):
        folder = self.new_folder()
        tessera("export", source, out=folder, **{"dtype": "fp32"} | flags)
        return folder

    def loss(self, model):
        """Over all of the job's data, as `eval` takes it."""
        tokens = np.load(self.job["data"]).astype(np.int64)
        length = SHORT["seq_len"]
        with torch.no_grad():
            samples = range((len(tokens) - 1) // length)
            return reference.loss_of(model.eval(), tokens, samples, length).item()

    def evaluation(self):
        flags = {key: self.job[key] for key in ("data", "precision", "device", "threads")}
        return flags | {"seq_len": SHORT["seq_len"]}
