/* The list of families. */
#include <string.h>

#include "base/numbers.h"
#include "base/path.h"
#include "models/config/family.h"
#include "models/config/wrapper.h"

/* NAME.c defines NAME_family. */
// clang-format off
#define EACH_FAMILY(X) \
    X(llama) X(mistral) X(qwen2) X(qwen3) X(gpt2) X(gpt_neox) \
    X(gemma2) X(gemma3_text) X(gemma4_text) X(gemma4_unified_text) \
    X(phi3) X(olmo2) X(olmo3) X(smollm3) X(granite) \
    X(qwen3_5_text) X(qwen3_5_moe_text) \
    X(mixtral) X(qwen2_moe) X(qwen3_moe) X(olmoe) X(gpt_oss) X(deepseek_v3) \
    X(bert) X(roberta)
// clang-format on

#define DECLARE(name) extern const Family name##_family;
#define ADDRESS(name) &name##_family,
EACH_FAMILY(DECLARE)
static const Family *const families[] = {EACH_FAMILY(ADDRESS)};

Status family_of(const json_t *json, const Family **family) {
    const char *name = NULL;
    TRY(json_optional_string(json, "model_type", &name));
    Path known = {""};
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (name && strcmp(name, families[i]->name) == 0) {
            *family = families[i];
            return OK;
        }
        known = path_format("%s%s%s", known.text, i ? ", " : "", families[i]->name);
        if (wrapper_around(families[i]))
            known = path_format("%s, %s", known.text, wrapper_around(families[i])->name);
    }
    if (!name)
        return fail(ERROR_INPUT, "model_type is missing; it must be one of %s", known.text);
    return fail(ERROR_INPUT, "model_type %.60s is not supported; use a model of type %s", name,
                known.text);
}
