/* Phi-3 and Phi-4: Llama with fused matrices, heads that may be rotated in part, and LongRoPE. */
#include "models/families/llama.h"

// clang-format off
/* transformers keeps embd_pdrop, and does not apply it. */
static const FamilyKey keys[] = {
    DECODER_KEYS,
    GATE_KEY("hidden_act"),
    VALUE("resid_pdrop", KEY_RATE, residual_dropout),
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

static const FamilyNames names = {
    LLAMA_NAMES,
    .block = {[BLOCK_ATTENTION_NORM] = "input_layernorm",
              [BLOCK_FEED_FORWARD_NORM] = "post_attention_layernorm",
              [BLOCK_QUERY] = "self_attn.qkv_proj",
              [BLOCK_KEY] = "self_attn.qkv_proj",
              [BLOCK_VALUE] = "self_attn.qkv_proj",
              [BLOCK_OUTPUT] = "self_attn.o_proj",
              [BLOCK_GATE] = "mlp.gate_up_proj",
              [BLOCK_UP] = "mlp.gate_up_proj",
              [BLOCK_DOWN] = "mlp.down_proj"},
    .qkv = QKV_FUSED, .fused_gate = true,
};

const Family phi3_family = {
    .name = "phi3", .architecture = "Phi3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names, DEFAULT_PADDING(32000),
    .rope = {ROPE_SPELLING_PHI, .fraction = 1}, .layers = {.rule = LAYERS_ALL_SLIDE},
    .defaults = {.norm_epsilon = 1e-5, .std = 0.02, .max_positions = 4096},
};
// clang-format on
