#include "data/prepare/documents/pieces.h"

#include <stdlib.h>

static Status encode_own_text(TextEncoder *encoder, Batch *batch) {
    int64_t cuts = text_encoder_cuts(encoder);
    batch->ids.count = 0;
    Status status = text_encode(encoder, batch->text.data + batch->lead,
                                batch->text.bytes - batch->lead, batch->last, &batch->ids);
    batch->cuts = text_encoder_cuts(encoder) - cuts;
    text_encoder_save(encoder, &batch->state_after);
    text_encoder_reset(encoder);
    return status;
}

void piece_encode(TextEncoder *encoder, Batch *batch) {
    Status status = OK;
    if (!batch->first)
        status = text_encode(encoder, batch->text.data, batch->lead, false, &batch->ids);
    text_encoder_save(encoder, &batch->state_before);
    if (status != OK || encode_own_text(encoder, batch) != OK)
        batch->state_before.bytes = 0;
}

static bool guessed_right(const Joiner *joiner, const Batch *batch) {
    const Text *guess = &batch->state_before;
    return guess->bytes > 0 &&
           (batch->first || (guess->bytes == joiner->state.bytes &&
                             memcmp(guess->data, joiner->state.data, (size_t)guess->bytes) == 0));
}

Status joiner_take(Joiner *joiner, Batch *batch) {
    if (!guessed_right(joiner, batch)) {
        TRY(source_check_text(&batch->source, batch->text.data + batch->lead,
                              batch->text.bytes - batch->lead, batch->line));
        if (!joiner->encoder)
            joiner->encoder = text_encoder_create(joiner->tokenizer);
        if (!batch->first)
            text_encoder_restore(joiner->encoder, &joiner->state);
        TRY(error_context(encode_own_text(joiner->encoder, batch), "%s: after line %lld",
                          batch->source.name.text, (long long)batch->line - 1));
    }
    joiner->state.bytes = 0;
    text_add(&joiner->state, batch->state_after.data, batch->state_after.bytes);
    return OK;
}

void joiner_free(Joiner *joiner) {
    text_encoder_destroy(joiner->encoder);
    free(joiner->state.data);
}
