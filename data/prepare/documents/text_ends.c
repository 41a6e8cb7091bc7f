#include "data/prepare/documents/text_ends.h"

#include "base/numbers.h"
#include "data/chat/marked.h"

/* Whether `part` is among the ids from `start` on, at `at`. */
static bool has_at(const Ids *ids, int64_t start, int64_t at, const Ids *part) {
    return part->count > 0 && at >= start && at + part->count <= ids->count &&
           memcmp(ids->items + at, part->items, (size_t)part->count * sizeof *ids->items) == 0;
}

void text_begin(const TextEnds *ends, Ids *ids, Text *mask, int64_t start) {
    const Ids *before = &tokenizer_template(ends->tokenizer)->before;
    int64_t spelt = 0;
    while (!ends->repeats && has_at(ids, start, start + spelt, before))
        spelt += before->count;
    if (before->count == spelt)
        return;
    size_t rest = (size_t)(ids->count - start - spelt);
    ids_reserve(ids, before->count);
    int32_t *text = ids->items + start;
    memmove(text + before->count, text + spelt, rest * sizeof *text);
    memcpy(text, before->items, (size_t)before->count * sizeof *text);
    ids->count += before->count - spelt;
    if (!mask)
        return;
    mask_extend(mask, ids->count, false);
    memmove(mask->data + start + before->count, mask->data + start + spelt, rest);
    memset(mask->data + start, false, (size_t)before->count);
    mask->bytes = ids->count;
}

static bool drop_last(Ids *ids, int64_t start, const Ids *part) {
    bool found = has_at(ids, start, ids->count - part->count, part);
    ids->count -= found ? part->count : 0;
    return found;
}

/* The spellings are those of byte-level BPE and of SentencePiece, which may put a space first. */
static bool is_line_breaks(const char *token) {
    static const char *const parts[] = {"\n", "\u010A", "<0x0A>", "\u2581"};
    for (int i = 0; token && i < COUNT_OF(parts); i++)
        if (strncmp(token, parts[i], strlen(parts[i])) == 0) {
            token += strlen(parts[i]);
            i = -1;
        }
    return token && !*token;
}

/* As an editor saves a text, and as a chat template ends its last turn. */
static bool ends_before_line_break(const TextEnds *ends, const Ids *ids, int64_t start) {
    int64_t last = ids->count - 1;
    while (last > start && is_line_breaks(tokenizer_token(ends->tokenizer, ids->items[last])))
        last--;
    return last < ids->count - 1 && ids->items[last] == ends->end;
}

void text_end(const TextEnds *ends, Ids *ids, Text *mask, int64_t start) {
    const Ids *after = &tokenizer_template(ends->tokenizer)->after;
    const Ids end = {&(int32_t){ends->end}, ends->end != NO_TOKEN, 1};
    if (!ends->repeats && ends_before_line_break(ends, ids, start))
        return;
    while (!ends->repeats && (drop_last(ids, start, &end) || drop_last(ids, start, after)))
        continue;
    if (mask)
        mask->bytes = ids->count;
    ids_extend(ids, after);
    if (after->count == 0 || after->items[after->count - 1] != ends->end)
        ids_extend(ids, &end);
    if (mask)
        mask_extend(mask, ids->count, true);
}

/* One token may be both the begin and the end, and the begin must stay. */
void text_wrap(const TextEnds *ends, Ids *ids, Text *mask, int64_t start) {
    text_begin(ends, ids, mask, start);
    text_end(ends, ids, mask, start + tokenizer_template(ends->tokenizer)->before.count);
}
