/* Qwen3.5: three layers of the gated delta rule to each of gated attention. */
#include "models/families/qwen3_5.h"

// clang-format off
static const FamilyKey keys[] = {
    SIZE("intermediate_size", feed_forward, MODEL_MAX_WIDTH),
    QWEN3_5_KEYS,
};
static const FixedKey fixed[] = {QWEN3_5_FIXED};
static const FamilyNames names = {QWEN3_5_NAMES, .block = {QWEN3_5_BLOCK_NAMES}};

const Family qwen3_5_text_family = {
    .name = "qwen3_5_text", .architecture = "Qwen3_5ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    QWEN3_5_LAYERS,
    .defaults = {QWEN3_5_DEFAULTS, .hidden = 4096, .feed_forward = 12288, .layers = 32,
                 .kv_heads = 4},
};
// clang-format on
