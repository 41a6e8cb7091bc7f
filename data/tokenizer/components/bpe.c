#include "data/tokenizer/components/bpe.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/components/component.h"

static Status read_settings(const json_t *model, Bpe *bpe) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = "BPE";
    double dropout = 0;
    TRY(json_optional_string(model, "type", &type));
    if (strcmp(type, "BPE") != 0)
        return fail(ERROR_INPUT, "%.60s is not supported; BPE and WordPiece are", type);
    TRY(component_check_keys(model, "vocab merges dropout unk_token fuse_unk byte_fallback "
                                    "ignore_merges continuing_subword_prefix end_of_word_suffix"));
    TRY(json_optional_number(model, "dropout", 0, 1, &dropout));
    if (dropout > 0)
        return fail(ERROR_INPUT, "dropout is not supported");
    for (int i = 0; i < COUNT_OF(affixes); i++) {
        const char *affix = "";
        TRY(json_optional_string(model, affixes[i], &affix));
        if (*affix)
            return fail(ERROR_INPUT, "%s is not supported", affixes[i]);
    }
    TRY(json_optional_boolean(model, "ignore_merges", &bpe->ignore_merges));
    return json_optional_boolean(model, "fuse_unk", &bpe->fuse_unknown);
}

static void note_character(Bpe *bpe, int32_t code, int32_t id) {
    if (code >= bpe->characters) {
        int32_t count = 2 * code + 1;
        bpe->character_ids = memory_resize(bpe->character_ids, count, sizeof(int32_t));
        while (bpe->characters < count)
            bpe->character_ids[bpe->characters++] = NO_TOKEN;
    }
    bpe->character_ids[code] = id;
}

static Status read_vocabulary(const json_t *model, Bpe *bpe) {
    TRY(vocabulary_read_model(model, &bpe->vocabulary));
    const char *token;
    json_t *value;
    json_object_foreach(bpe->vocabulary, token, value) {
        int64_t end = 0;
        int32_t code = utf8_next(token, &end);
        if (*token && !token[end])
            note_character(bpe, code, (int32_t)json_integer_value(value));
    }
    return OK;
}

static Status read_fallbacks(const json_t *model, Bpe *bpe) {
    const char *unknown = NULL;
    bool falls_back = false;
    TRY(json_optional_string(model, "unk_token", &unknown));
    TRY(json_optional_boolean(model, "byte_fallback", &falls_back));
    bpe->unknown = unknown ? bpe_id(bpe, unknown) : NO_TOKEN;
    if (unknown && bpe->unknown == NO_TOKEN)
        return fail(ERROR_INPUT, "unk_token \"%.60s\" is not in vocab", unknown);
    for (unsigned byte = 0; byte < 256; byte++) {
        char token[8];
        snprintf(token, sizeof token, "<0x%02X>", byte);
        bpe->byte_ids[byte] = falls_back ? bpe_id(bpe, token) : NO_TOKEN;
    }
    return OK;
}

/* A merge is "left right" or ["left", "right"]. Puts the two side by side in `joined`, and gives
 * the left one's length, or 0 if it is neither. */
static int64_t join(const json_t *entry, Text *joined) {
    const char *left = json_string_value(entry), *right = left ? strchr(left, ' ') : NULL;
    int64_t length = right ? right++ - left : 0;
    if (right && strchr(right, ' '))
        return 0;
    if (json_array_size(entry) == 2) {
        left = json_string_value(json_array_get(entry, 0));
        right = json_string_value(json_array_get(entry, 1));
        length = left ? (int64_t)strlen(left) : 0;
    }
    if (length == 0 || !right || !*right)
        return 0;
    joined->bytes = 0;
    text_add(joined, left, length);
    text_add(joined, right, (int64_t)strlen(right));
    return length;
}

static Status add_merge(Bpe *bpe, const json_t *entry, int32_t rank, Text *joined) {
    int64_t middle = join(entry, joined);
    if (middle == 0)
        return fail(ERROR_INPUT, "merge %d is not a pair of tokens", rank);
    char *text = joined->data;
    int32_t before = utf8_previous(text, &(int64_t){middle});
    uint64_t bit = bpe_hash(before, utf8_next(text, &(int64_t){middle})) % JOIN_BITS;
    bpe->joins[bit / 8] |= 1 << bit % 8;

    Merge merge = {.right = bpe_id(bpe, text + middle), .rank = rank, .result = bpe_id(bpe, text)};
    const char *missing = merge.right == NO_TOKEN ? text + middle : text;
    if (merge.right != NO_TOKEN && merge.result != NO_TOKEN) {
        text[middle] = '\0';
        merge.left = bpe_id(bpe, text);
    }
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.result == NO_TOKEN)
        return fail(ERROR_INPUT, "merge %d needs \"%.60s\", which is not in vocab", rank, missing);
    *bpe_merge(bpe, merge.left, merge.right) = merge;
    return OK;
}

static Status read_merges(const json_t *model, Bpe *bpe) {
    const json_t *list = json_object_get(model, "merges");
    if (!json_is_array(list))
        return fail(ERROR_INPUT, "merges must be a list");
    uint64_t slots = 1;
    while (slots < 3 * json_array_size(list))
        slots *= 2;
    bpe->merges = NEW(Merge, (int64_t)slots);
    bpe->merge_mask = slots - 1;
    bpe->joins = NEW(uint8_t, JOIN_BITS / 8);
    Status status = OK;
    Text joined = {0};
    for (size_t i = 0; i < json_array_size(list) && status == OK; i++) {
        const char *line = json_string_value(json_array_get(list, i));
        if (!line || strncmp(line, "#version", 8) != 0) /* the heading of a merges.txt */
            status = add_merge(bpe, json_array_get(list, i), (int32_t)i + 1, &joined);
    }
    free(joined.data);
    return status;
}

Status bpe_read(const json_t *model, Bpe *bpe) {
    TRY(read_settings(model, bpe));
    TRY(read_vocabulary(model, bpe));
    TRY(read_fallbacks(model, bpe));
    return read_merges(model, bpe);
}

void bpe_free(Bpe *bpe) {
    json_decref(bpe->vocabulary);
    free(bpe->character_ids);
    free(bpe->merges);
    free(bpe->joins);
    *bpe = (Bpe){0};
}
