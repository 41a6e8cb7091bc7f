#include "data/corpus/pieces.h"

#include <stdlib.h>

#include "base/unicode.h"

int64_t count_lines(const char *text, int64_t bytes) {
    int64_t lines = 0;
    for (int64_t at = 0; at < bytes; at++, lines++) {
        const char *end = memchr(text + at, '\n', (size_t)(bytes - at));
        if (!end)
            break;
        at = end - text;
    }
    return lines;
}

Status check_text(const Source *source, const char *text, int64_t bytes, int64_t first_line) {
    int64_t valid = utf8_valid_bytes(text, bytes);
    if (valid == bytes)
        return OK;
    return fail(ERROR_INPUT,
                "%s: %s %lld is not valid %s text; convert the file, with iconv for example",
                source->name.text, source->unit, (long long)(first_line + count_lines(text, valid)),
                source->encoding);
}

Status check_no_nuls(const Source *source, const char *text, int64_t bytes, int64_t first_line) {
    static const char run[8];
    const char *first = memchr(text, '\0', (size_t)bytes);
    const char *found =
        first ? memmem(first, (size_t)(text + bytes - first), run, sizeof run) : NULL;
    if (!found)
        return OK;
    return fail(ERROR_INPUT, "%s: %s %lld " FILLED_WITH_NULS, source->name.text, source->unit,
                (long long)(first_line + count_lines(text, found - text)));
}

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
        TRY(check_text(&batch->source, batch->text.data + batch->lead,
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
