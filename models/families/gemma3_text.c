/* Gemma 3's text model: norms on the heads, and a rotary base for each type of layer. */
#include "models/families/gemma.h"

// clang-format off
/* transformers keeps attn_logit_softcapping, and does not apply it. */
static const FamilyKey keys[] = {GEMMA_KEYS, SCORE_SIZE_KEY, LLAMA_KEYS_AFTER};
static const FixedKey fixed[] = {{"use_bidirectional_attention", "false"}, ALWAYS_FIXED};

const Family gemma3_text_family = {
    .name = "gemma3_text", .architecture = "Gemma3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &gemma_names, DEFAULT_PADDING(0),
    .rope = {ROPE_SPELLING_BY_TYPE, .theta = 1e6, .sliding_theta_key = "rope_local_base_freq"},
    .layers = {LAYERS_PERIODIC, .period = 6, .period_key = "sliding_window_pattern"},
    .heads_divide_hidden = true,
    .defaults = {GEMMA_DEFAULTS, .vocabulary = 262208, .layers = 26, .max_positions = 131072,
                 .norm = MODEL_NORM_RMS_PLUS_ONE, .qk_norm = QK_NORM_HEAD, .window = 4096,
                 .score_size = 256},
};
// clang-format on
