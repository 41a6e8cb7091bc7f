/* OLMo 3: OLMo 2 with a window in three layers of four. Rotary scaling reaches only the fourth. */
#include "models/families/olmo.h"

// clang-format off
static const FamilyKey keys[] = {OLMO_KEYS};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family olmo3_family = {
    .name = "olmo3", .architecture = "Olmo3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &olmo_names, DEFAULT_PADDING(1),
    .rope = {ROPE_SPELLING_BY_TYPE, .theta = 5e5, .sliding_theta = 5e5},
    .layers = {LAYERS_PERIODIC, .period = 4},
    .defaults = {OLMO_DEFAULTS, .window = 4096},
};
// clang-format on
