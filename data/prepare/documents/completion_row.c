#include "data/prepare/documents/completion_row.h"

#include "base/unicode.h"
#include "data/prepare/documents/row_fields.h"

Status completion_row_read(RowReader *reader, const Value *row, Value prompt, Value completion) {
    Batch *batch = reader->batch;
    int64_t start = batch->ids.count;
    Value system;
    TRY(row_system_prompt(reader, row, &system));
    if (system.kind)
        return fail(ERROR_INPUT, "a plain prompt and completion have no place for the row's system "
                                 "prompt; give --as-chat or --chat-template");
    reader->kind = DOCUMENT_COMPLETION;
    Marked marked = {0};
    bool all = reader->settings->train_on == TRAIN_ON_ALL;
    batch->effects |= all ? EFFECT_TRAIN_ON : 0;
    if (all)
        marked_toggle(&marked);
    text_add(&marked.text, prompt.text, prompt.number);
    if (!all)
        marked_toggle(&marked);
    text_add(&marked.text, completion.text, completion.number);
    Status status = row_reader_encode_marked(reader, &marked);
    marked_free(&marked);
    TRY(status);
    text_wrap(&reader->settings->ends, &batch->ids, &batch->mask, start);
    return OK;
}

/* As TRL finds it, in whole characters. A space before the first difference goes to the answers,
 * and so does the last character of a text that the other begins with. */
static int64_t shared_bytes(const Value *one, const Value *other) {
    int64_t shorter = min64(one->number, other->number), shared = 0;
    while (shared < shorter && one->text[shared] == other->text[shared])
        shared++;
    bool differ = shared < shorter;
    shared -= !differ && shared > 0;
    while (shared > 0 && utf8_continues(one->text[shared]))
        shared--;
    return shared - (differ && shared > 0 && one->text[shared - 1] == ' ');
}

static int64_t first_trained(const Batch *batch, int64_t start, int64_t end) {
    const char *mask = batch->mask.data + start, *found = memchr(mask, true, (size_t)(end - start));
    return found ? found - mask : end - start;
}

/* Where the prompt's end merges with one answer into a token, the other is scored from there too,
 * so that both probabilities are given the same tokens. */
static void begin_together(Batch *batch, const int64_t bounds[PAIR_SIDES + 1]) {
    int64_t first = min64(first_trained(batch, bounds[0], bounds[1]),
                          first_trained(batch, bounds[1], bounds[2]));
    for (int side = 0; side < PAIR_SIDES; side++)
        memset(batch->mask.data + bounds[side] + first, true,
               (size_t)(bounds[side + 1] - bounds[side] - first));
}

Status completion_row_read_pair(RowReader *reader, const Value *row, Value prompt,
                                const Value answers[PAIR_SIDES]) {
    int64_t shared = 0, bounds[PAIR_SIDES + 1] = {reader->batch->ids.count};
    if (prompt.kind != VALUE_STRING) {
        shared = shared_bytes(&answers[0], &answers[1]);
        prompt = (Value){.text = answers->text, .number = shared};
    }
    for (int side = 0; side < PAIR_SIDES; side++) {
        Value answer = {.text = answers[side].text + shared,
                        .number = answers[side].number - shared};
        TRY(completion_row_read(reader, row, prompt, answer));
        TRY(row_reader_end_side(reader, side, bounds[side]));
        bounds[side + 1] = reader->batch->ids.count;
    }
    begin_together(reader->batch, bounds);
    return OK;
}
