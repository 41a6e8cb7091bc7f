"""Published config.json files leave keys out, add their own, and wrap their text models."""

import pytest
import reference
from families import config_of
from model_files import drive, write_json
from product import report

TRANSFORMERS_5 = ["rope_parameters"]
TRANSFORMERS_4 = ["rope_theta", "rope_scaling", "partial_rotary_factor"]
QWEN3_5 = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 10**7}
QWEN3_5["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
GEMMA3_DEFAULTS = ["vocab_size", "max_position_embeddings", "tie_word_embeddings", "rms_norm_eps"]
GEMMA3_DEFAULTS += ["rope_theta", "rope_local_base_freq", "layer_types", "sliding_window_pattern"]
NO_WINDOW = {"use_sliding_window": False, "max_window_layers": 21}

# For a preset: the keys that its published file lacks, those that it has besides, and its wrapper.
QUIRKS = {
    "qwen3-30b-a3b": ([*TRANSFORMERS_5, "num_local_experts"], NO_WINDOW, None),
    "qwen1.5-moe-a2.7b": (
        [*TRANSFORMERS_5, "qkv_bias", "mlp_only_layers", "layer_types"],
        NO_WINDOW | {"sliding_window": 32768},
        None,
    ),
    "mixtral-8x7b": ([*TRANSFORMERS_5, "head_dim"], {"output_router_logits": False}, None),
    "gpt-oss-20b": (
        TRANSFORMERS_5,
        {"experts_per_token": 4, "swiglu_limit": 7.0, "hidden_act": "silu"}
        | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}},
        None,
    ),
    "gemma2-9b": (
        [*TRANSFORMERS_5, "layer_types", "tie_word_embeddings"],
        {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096},
        None,
    ),
    "gemma3-27b": ([*TRANSFORMERS_5, *GEMMA3_DEFAULTS], {}, "gemma3"),
    "gemma4-31b": (
        [],
        {"use_bidirectional_attention": "vision", "expert_intermediate_size": None},
        "gemma4",
    ),
    "gemma4-12b": (["max_position_embeddings", "sliding_window"], {}, "gemma4_unified"),
    "deepseek-v3": (
        [*TRANSFORMERS_5, "rope_interleave"],
        {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
        | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
        None,
    ),
    "phi-4": (
        [*TRANSFORMERS_5, "head_dim", "partial_rotary_factor"],
        {"attention_bias": False, "embd_pdrop": 0.0},
        None,
    ),
    "qwen3.5-27b": ([*TRANSFORMERS_4, "tie_word_embeddings"], QWEN3_5, "qwen3_5"),
    "qwen3.6-35b-a3b": (
        ["rope_theta", "rope_scaling"],
        QWEN3_5 | {"output_gate_type": "swish"},
        "qwen3_5_moe",
    ),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_file_with_the_quirks_of_the_published_one_means_what_its_preset_does(tmp_path, name):
    lacking, besides, wrapper = QUIRKS[name]
    (preset,) = drive([name])
    config = dict(preset["config"])
    for key in lacking:
        del config[key]
    config |= besides
    if wrapper:
        config = {"model_type": wrapper, "text_config": config, "vision_config": {"depth": 27}}
    path = write_json(tmp_path / "config.json", config)
    assert drive([path]) == [preset]
    assert report("plan", model=path, ranks=8)["parameters"] == preset["parameters"]


def test_a_default_padding_token_past_the_vocabulary_stays_out_of_the_export(new_run, tmp_path):
    config = config_of("smollm3")
    del config["pad_token_id"]
    model = write_json(tmp_path / "config.json", config)
    new_run(model=model, steps=3, export=tmp_path / "out").train()
    assert reference.load(tmp_path / "out").config.pad_token_id is None
