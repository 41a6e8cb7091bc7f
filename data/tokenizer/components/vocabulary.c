#include "data/tokenizer/components/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"

Status vocabulary_read_model(const json_t *model, json_t **ids) {
    *ids = json_incref(json_object_get(model, "vocab"));
    if (json_object_size(*ids) == 0)
        return fail(ERROR_INPUT, "vocab must be an object of tokens and their ids");
    const char *token;
    json_t *id;
    json_object_foreach(*ids, token, id) {
        TRY(error_context(json_need_integer(*ids, token, 0, MAX_TOKEN_ID, &(int64_t){0}), "vocab"));
    }
    return OK;
}

static void take_fingerprint(Vocabulary *vocabulary) {
    uint64_t hash = 0;
    for (int32_t id = 0; id < vocabulary->size; id++)
        if (vocabulary->tokens[id])
            hash = XXH3_64bits_withSeed(vocabulary->tokens[id], strlen(vocabulary->tokens[id]),
                                        hash + (uint64_t)id);
    snprintf(vocabulary->fingerprint, sizeof vocabulary->fingerprint, "%016" PRIx64, hash);
}

Status vocabulary_list(Vocabulary *vocabulary) {
    json_t *sets[] = {vocabulary->model, vocabulary->added}, *id;
    const char *token;
    for (int i = 0; i < COUNT_OF(sets); i++)
        json_object_foreach(sets[i], token, id) {
            vocabulary->size = (int32_t)max64(vocabulary->size, json_integer_value(id) + 1);
        }
    free(vocabulary->tokens);
    vocabulary->tokens = NEW(const char *, vocabulary->size);
    for (int i = 0; i < COUNT_OF(sets); i++)
        json_object_foreach(sets[i], token, id) {
            const char **place = &vocabulary->tokens[json_integer_value(id)];
            if (*place && strcmp(*place, token) != 0)
                return fail(ERROR_INPUT, "\"%.60s\" and \"%.60s\" both have the id %lld", *place,
                            token, json_integer_value(id));
            *place = token;
        }
    take_fingerprint(vocabulary);
    return OK;
}

void vocabulary_free(Vocabulary *vocabulary) {
    json_decref(vocabulary->added);
    free(vocabulary->tokens);
}

const char *vocabulary_token(const Vocabulary *vocabulary, int64_t id) {
    return id >= 0 && id < vocabulary->size ? vocabulary->tokens[id] : NULL;
}

int32_t vocabulary_id(const Vocabulary *vocabulary, const char *token) {
    int32_t added = vocabulary_find(vocabulary->added, token);
    return added != NO_TOKEN ? added : vocabulary_find(vocabulary->model, token);
}
