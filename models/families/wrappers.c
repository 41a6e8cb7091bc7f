/* The model types that wrap a family's text model. */
#include "models/config/wrapper.h"

const Wrapper wrappers[] = {
    {"gemma3", "gemma3_text", .ignored = "final_logit_softcapping", .old_names = true},
    {"gemma4", .family = "gemma4_text"},
    {"gemma4_unified", .family = "gemma4_unified_text"},
    {"qwen3_5", .family = "qwen3_5_text"},
    {"qwen3_5_moe", .family = "qwen3_5_moe_text"},
    {0},
};
