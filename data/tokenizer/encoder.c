/* Each stage is given the next bytes of a piece, and whether they end it. It passes on what is
 * certain and says how many bytes it took; the rest wait, and come again with more. */
#include "data/tokenizer/encoder.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/components/merger.h"
#include "data/tokenizer/parts.h"

enum { SLICE_BYTES = 1 << 16 };

typedef struct {
    const char *text;
    int64_t bytes;
    bool ends;
} Part;

typedef struct {
    bool open;     /* it has had some of a piece, and not its end */
    Text held;     /* what it has not taken */
    int64_t retry; /* twice what it last left, so that the work on a long word stays linear */
    Text output;
    Matcher *matcher;
    int64_t stripped; /* bytes at the start of `held` that an added token has taken with it */
} StageState;

struct TextEncoder {
    const Stages *stages;
    bool raw_bytes;
    int last_stage; /* the one after `stages`, which is the model */
    StageState states[MAX_STAGES + 1];
    const WordPiece *wordpiece;
    Merger *merger;  /* NULL unless the model is BPE */
    bool past_start; /* the text has had an added token, or a part through every stage */
    int64_t cuts;
    Ids *ids;
};

static Status feed(TextEncoder *encoder, int stage, Part part);

static Status pass_on(TextEncoder *encoder, int stage, const char *text, int64_t bytes, bool ends) {
    if (bytes == 0 && !(ends && encoder->states[stage + 1].open))
        return OK;
    return feed(encoder, stage + 1, (Part){text, bytes, ends});
}

static int64_t white_space_start(const char *text, int64_t at, int64_t limit) {
    for (int64_t before = at; at > limit && unicode_is_white_space(utf8_previous(text, &before));)
        at = before;
    return at;
}

static int64_t white_space_end(const char *text, int64_t at, int64_t limit) {
    for (int64_t after = at; at < limit && unicode_is_white_space(utf8_next(text, &after));)
        at = after;
    return at;
}

/* As in the tokenizers library, the search goes on inside white space that a token has stripped. */
static Status run_added(TextEncoder *encoder, int stage, Part part, int64_t *taken) {
    const TokenTrie *set = encoder->stages->items[stage].added;
    StageState *state = &encoder->states[stage];
    int64_t done = state->stripped;
    AddedMatch match = {0};
    while ((match = token_trie_find(set, part.text, part.bytes, match.end, part.ends)).token) {
        int64_t start = match.start, end = match.end;
        if (match.token->strips_right)
            end = white_space_end(part.text, max64(end, done), part.bytes);
        if (end == part.bytes && !part.ends)
            break;
        if (match.token->strips_left)
            start = white_space_start(part.text, start, done);
        TRY(pass_on(encoder, stage, part.text + done, max64(start - done, 0), true));
        if (!match.token->strips_left || end > done)
            ids_add(encoder->ids, match.token->id);
        encoder->past_start = true;
        done = end;
    }
    *taken = match.start;
    if (!part.ends && set->any_strips_left)
        *taken = white_space_start(part.text, match.start, done);
    state->stripped = max64(done - *taken, 0);
    return pass_on(encoder, stage, part.text + done, max64(*taken - done, 0), part.ends);
}

static Status run_rewrite(TextEncoder *encoder, int stage, Part part) {
    Text *output = &encoder->states[stage].output;
    output->bytes = 0;
    stage_rewrite(&encoder->stages->items[stage], part.text, part.bytes, output);
    return pass_on(encoder, stage, output->data, output->bytes, part.ends);
}

static Status run_normal_form(TextEncoder *encoder, int stage, Part part, int64_t *taken) {
    *taken = part.ends ? part.bytes : normal_form_settled(part.text, part.bytes);
    return run_rewrite(encoder, stage, (Part){part.text, *taken, part.ends});
}

static Status run_prepend(TextEncoder *encoder, int stage, Part part) {
    const Stage *settings = &encoder->stages->items[stage];
    const Character *prefix = &settings->to;
    if (encoder->states[stage].open || (settings->first_only && encoder->past_start) ||
        (settings->unless_there && part.bytes >= prefix->bytes &&
         memcmp(part.text, prefix->text, (size_t)prefix->bytes) == 0))
        return pass_on(encoder, stage, part.text, part.bytes, part.ends);
    return run_rewrite(encoder, stage, part);
}

static Status run_split(TextEncoder *encoder, int stage, Part part, int64_t *taken) {
    const Stage *settings = &encoder->stages->items[stage];
    Matcher *matcher = encoder->states[stage].matcher;
    matcher_begin(matcher, part.text, part.bytes, part.ends);
    for (int64_t at = 0;;) {
        Match match = {at, at};
        if (at < part.bytes)
            TRY(matcher_find(matcher, at, &match));
        bool found = match.end > match.start;
        if (!settings->no_gaps)
            TRY(pass_on(encoder, stage, part.text + at, match.start - at,
                        found ? !settings->joins : part.ends));
        *taken = at = match.end;
        if (!found)
            return OK;
        if (!settings->no_matches)
            TRY(pass_on(encoder, stage, part.text + match.start, match.end - match.start, true));
    }
}

static Status run_words(TextEncoder *encoder, int stage, Part part) {
    int64_t word = 0;
    for (int64_t at = 0, next = 0; at < part.bytes; at = next) {
        int32_t code = utf8_next(part.text, &next);
        bool is_punctuation = bert_text_is_punctuation(code);
        if (!is_punctuation && !unicode_is_white_space(code))
            continue;
        TRY(pass_on(encoder, stage, part.text + word, at - word, true));
        if (is_punctuation)
            TRY(pass_on(encoder, stage, part.text + at, next - at, true));
        word = next;
    }
    return pass_on(encoder, stage, part.text + word, part.bytes - word, part.ends);
}

/* Gives the bytes taken. */
static int64_t run_model(TextEncoder *encoder, Part part) {
    if (encoder->merger)
        return merger_encode(encoder->merger, part.text, part.bytes, part.ends, encoder->ids);
    if (!part.ends)
        return 0;
    wordpiece_encode(encoder->wordpiece, part.text, part.bytes,
                     &encoder->states[encoder->last_stage].output, encoder->ids);
    return part.bytes;
}

static Status run_stage(TextEncoder *encoder, int stage, Part part, int64_t *taken) {
    *taken = part.bytes;
    if (stage == encoder->last_stage) {
        *taken = run_model(encoder, part);
        return OK;
    }
    switch (encoder->stages->items[stage].kind) {
    case STAGE_ADDED: return run_added(encoder, stage, part, taken);
    case STAGE_NORMAL_FORM: return run_normal_form(encoder, stage, part, taken);
    case STAGE_PREPEND: return run_prepend(encoder, stage, part);
    case STAGE_WORDS: return run_words(encoder, stage, part);
    case STAGE_CHARACTERS:
    case STAGE_REPLACE: return run_rewrite(encoder, stage, part);
    default: return run_split(encoder, stage, part, taken);
    }
}

static Status feed(TextEncoder *encoder, int stage, Part part) {
    StageState *state = &encoder->states[stage];
    Text *held = &state->held;
    bool holding = held->bytes > 0;
    if (holding) {
        text_add(held, part.text, part.bytes);
        if (!part.ends && held->bytes < state->retry)
            return OK;
        part = (Part){held->data, held->bytes, part.ends};
    }
    int64_t taken;
    TRY(run_stage(encoder, stage, part, &taken));
    state->open = !part.ends;
    encoder->past_start |= stage == encoder->last_stage;
    if (holding)
        text_drop(held, taken);
    else if (taken < part.bytes)
        text_add(held, part.text + taken, part.bytes - taken);
    state->retry = min64(2 * held->bytes, held->bytes + ENCODER_MAX_HELD_BYTES / 4);
    if (held->bytes <= ENCODER_MAX_HELD_BYTES)
        return OK;
    encoder->cuts++;
    return feed(encoder, stage, (Part){"", 0, true});
}

TextEncoder *text_encoder_create(const Tokenizer *tokenizer) {
    TextEncoder *encoder = NEW(TextEncoder, 1);
    const Stages *stages = encoder->stages = &tokenizer->stages;
    encoder->raw_bytes = tokenizer->raw_bytes;
    encoder->last_stage = stages->count;
    encoder->wordpiece = &tokenizer->wordpiece;
    encoder->merger = tokenizer->bpe.vocabulary ? merger_create(&tokenizer->bpe) : NULL;
    for (int i = 0; i < stages->count; i++)
        if (stages->items[i].pattern)
            encoder->states[i].matcher = matcher_create(stages->items[i].pattern);
    return encoder;
}

void text_encoder_destroy(TextEncoder *encoder) {
    if (!encoder)
        return;
    for (int i = 0; i <= encoder->last_stage; i++) {
        free(encoder->states[i].held.data);
        free(encoder->states[i].output.data);
        matcher_destroy(encoder->states[i].matcher);
    }
    if (encoder->merger)
        merger_destroy(encoder->merger);
    free(encoder);
}

static Status add_raw_bytes(const char *text, int64_t bytes, Ids *ids) {
    int32_t *place = ids_reserve(ids, bytes);
    for (int64_t i = 0; i < bytes; i++)
        place[i] = (unsigned char)text[i];
    ids->count += bytes;
    return OK;
}

/* Slices keep the stages' buffers small, however long the text. */
static Status feed_slices(TextEncoder *encoder, const char *text, int64_t bytes, bool last) {
    while (bytes > SLICE_BYTES) {
        int64_t slice = SLICE_BYTES;
        while (utf8_continues(text[slice]))
            slice--;
        TRY(feed(encoder, 0, (Part){text, slice, false}));
        text += slice;
        bytes -= slice;
    }
    return feed(encoder, 0, (Part){text, bytes, last});
}

Status text_encode(TextEncoder *encoder, const char *text, int64_t bytes, bool last, Ids *ids) {
    encoder->ids = ids;
    Status status = !utf8_is_valid(text, bytes) ? fail(ERROR_INPUT, "the text is not valid UTF-8")
                    : encoder->raw_bytes        ? add_raw_bytes(text, bytes, ids)
                                                : feed_slices(encoder, text, bytes, last);
    if (status != OK || last)
        text_encoder_reset(encoder);
    return status;
}

void text_encoder_reset(TextEncoder *encoder) {
    encoder->past_start = false;
    for (StageState *state = encoder->states; state <= encoder->states + encoder->last_stage;
         state++) {
        state->held.bytes = state->stripped = state->retry = 0;
        state->open = false;
    }
}

enum { SAVED_OPEN, SAVED_RETRY, SAVED_STRIPPED, SAVED_HELD, SAVED_NUMBERS };

void text_encoder_save(const TextEncoder *encoder, Text *saved) {
    saved->bytes = 0;
    text_add(saved, &(char){encoder->past_start}, 1);
    for (int i = 0; i <= encoder->last_stage; i++) {
        const StageState *state = &encoder->states[i];
        int64_t numbers[SAVED_NUMBERS] = {state->open, state->retry, state->stripped,
                                          state->held.bytes};
        text_add(saved, (const char *)numbers, sizeof numbers);
        text_add(saved, state->held.data, state->held.bytes);
    }
}

void text_encoder_restore(TextEncoder *encoder, const Text *saved) {
    const char *at = saved->data;
    encoder->past_start = *at++;
    for (int i = 0; i <= encoder->last_stage; i++) {
        StageState *state = &encoder->states[i];
        int64_t numbers[SAVED_NUMBERS];
        memcpy(numbers, at, sizeof numbers);
        state->open = numbers[SAVED_OPEN];
        state->retry = numbers[SAVED_RETRY];
        state->stripped = numbers[SAVED_STRIPPED];
        state->held.bytes = 0;
        text_add(&state->held, at + sizeof numbers, numbers[SAVED_HELD]);
        at += sizeof numbers + numbers[SAVED_HELD];
    }
}

int64_t text_encoder_cuts(const TextEncoder *encoder) {
    return encoder->cuts;
}
