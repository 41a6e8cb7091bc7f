/* The text model of Gemma 4 12B, which has neither experts nor an input for each layer. */
#include "models/families/gemma4.h"

// clang-format off
static const FamilyKey keys[] = {GEMMA4_KEYS, LLAMA_KEYS_AFTER};
static const FixedKey fixed[] = {GEMMA4_FIXED};

const Family gemma4_unified_text_family = {
    .name = "gemma4_unified_text", .architecture = "Gemma4UnifiedForCausalLM",
    .keys = keys, .fixed = fixed, .names = &gemma4_names, DEFAULT_PADDING(0),
    GEMMA4_LAYERS,
    .defaults = {GEMMA4_DEFAULTS, .max_positions = 262144, .window = 1024},
};
// clang-format on
