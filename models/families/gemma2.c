/* Gemma 2: soft caps on the scores and the logits, and a window in every other layer. */
#include "models/families/gemma.h"

// clang-format off
static const FamilyKey keys[] = {
    GEMMA_KEYS,
    SCORE_SIZE_KEY,
    VALUE("attn_logit_softcapping", KEY_LIMIT, score_cap),
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {{"use_bidirectional_attention", "false"}, ALWAYS_FIXED};

const FamilyNames gemma_names = {LLAMA_NAMES, .block = {GEMMA_BLOCK_NAMES}};

const Family gemma2_family = {
    .name = "gemma2", .architecture = "Gemma2ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &gemma_names, DEFAULT_PADDING(0),
    .layers = {LAYERS_PERIODIC, .period = 2}, .heads_divide_hidden = true,
    .defaults = {GEMMA_DEFAULTS, .vocabulary = 256000, .layers = 26, .max_positions = 8192,
                 .norm = MODEL_NORM_RMS_PLUS_ONE, .window = 4096,
                 .score_size = 256, .score_cap = 50, .logit_cap = 30},
};
// clang-format on
