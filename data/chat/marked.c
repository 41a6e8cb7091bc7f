#include "data/chat/marked.h"

#include <stdlib.h>

/* The ids of the text up to a mark, had it ended there: `certain` that the whole text has too, and
 * then a tail. */
typedef struct {
    int64_t certain, tail_end;
} Prefix;

void marked_free(Marked *marked) {
    free(marked->text.data);
    free(marked->marks);
    *marked = (Marked){0};
}

void examples_free(Examples *examples) {
    for (int64_t i = 0; i < examples->count; i++)
        marked_free(&examples->items[i]);
    free(examples->items);
    *examples = (Examples){0};
}

void mask_extend(Text *mask, int64_t count, bool trained) {
    while (mask->bytes < count)
        text_add(mask, &(char){trained}, 1);
}

Status marked_encode(const Marked *marked, TextEncoder *encoder, Ids *ids, Text *mask) {
    Status status;
    Prefix *prefixes = NEW(Prefix, marked->mark_count);
    Ids tails = {0};
    Text state = {0};
    int64_t done = 0;
    for (int64_t i = 0; i < marked->mark_count; done = marked->marks[i++]) {
        TRY_OR_DONE(
            text_encode(encoder, marked->text.data + done, marked->marks[i] - done, false, ids));
        text_encoder_save(encoder, &state);
        TRY_OR_DONE(text_encode(encoder, "", 0, true, &tails));
        text_encoder_restore(encoder, &state);
        prefixes[i] = (Prefix){ids->count, tails.count};
    }
    TRY_OR_DONE(
        text_encode(encoder, marked->text.data + done, marked->text.bytes - done, true, ids));
    for (int64_t i = 0, tail = 0; i < marked->mark_count; tail = prefixes[i++].tail_end) {
        int64_t shared = prefixes[i].certain;
        while (tail < prefixes[i].tail_end && shared < ids->count &&
               tails.items[tail++] == ids->items[shared])
            shared++;
        mask_extend(mask, shared, i % 2);
    }
    mask_extend(mask, ids->count, marked->mark_count % 2);
done:
    free(prefixes);
    free(tails.items);
    free(state.data);
    return status;
}
