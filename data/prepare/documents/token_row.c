#include "data/prepare/documents/token_row.h"

#include <stdlib.h>

#include "data/prepare/documents/number_column.h"
#include "data/prepare/documents/row_fields.h"
#include "data/prepare/documents/token_bounds.h"

enum { IGNORED_LABEL = -100 };

enum { IDS, LABELS, FIRST_PADDING, FIRST_LOSS = FIRST_PADDING + 2, COLUMNS = FIRST_LOSS + 4 };

static bool all_set(const NumberColumn *columns, int first, int end, int64_t place) {
    for (int i = first; i < end; i++)
        if (columns[i].values.items && !columns[i].values.items[place])
            return false;
    return true;
}

static Status add_token(RowReader *reader, const NumberColumn *columns, int64_t place) {
    const Tokenizer *tokenizer = reader->settings->ends.tokenizer;
    const int32_t *labels = columns[LABELS].values.items;
    int32_t id = columns[IDS].values.items[place];
    if (id < 0)
        return fail(ERROR_INPUT, "%s[%lld] is %d, which is no id", columns[IDS].field,
                    (long long)place, id);
    if (tokenizer && id >= tokenizer_size(tokenizer))
        return fail(ERROR_INPUT,
                    "%s[%lld] is %d, outside the tokenizer's vocabulary of %d; give the tokenizer "
                    "that made these ids",
                    columns[IDS].field, (long long)place, id, tokenizer_size(tokenizer));
    if (labels && labels[place] != IGNORED_LABEL && labels[place] != id)
        return fail(ERROR_INPUT,
                    "labels[%lld] is %d where the id is %d; a label must be its own id or -100, "
                    "neither shifted nor hidden as for BERT",
                    (long long)place, labels[place], id);
    ids_add(&reader->batch->ids, id);
    if (reader->kind == DOCUMENT_LABELLED)
        mask_extend(&reader->batch->mask, reader->batch->ids.count,
                    (!labels || labels[place] == id) &&
                        all_set(columns, FIRST_LOSS, COLUMNS, place));
    return OK;
}

static Status add_tokens(RowReader *reader, const Value *row, const NumberColumn *columns) {
    if (!columns[IDS].values.items)
        return OK;
    Status status;
    int64_t count = columns[IDS].values.count, begun = reader->batch->ids.count;
    bool *kept = NEW(bool, count), *starts = NEW(bool, count), ended = false;
    for (int64_t place = 0; place < count; place++)
        kept[place] = all_set(columns, FIRST_PADDING, FIRST_LOSS, place);
    TRY_OR_DONE(
        token_bounds_find(reader, row, &columns[FIRST_PADDING].values, kept, count, starts));
    for (int64_t place = 0; place < count; place++) {
        ended |= starts[place];
        if (!kept[place])
            continue;
        if (ended && reader->batch->ids.count > begun)
            row_reader_end_document(reader)->packed = true;
        ended = false;
        TRY_OR_DONE(add_token(reader, columns, place));
    }
done:
    free(kept);
    free(starts);
    return status;
}

Status token_row_read(RowReader *reader, const Value *row, const char *field) {
    if (row_peek(reader, row, "masked_lm_ids").kind ||
        row_peek(reader, row, "masked_lm_positions").kind)
        return fail(ERROR_INPUT, "the ids are already masked for BERT (the row has masked_lm "
                                 "fields), so they are not the text; prepare the text itself");
    Value mask = row_peek(reader, row, "mask");
    if (value_has_any(&mask) && !reader->settings->legacy)
        return fail(ERROR_INPUT, "tools differ on whether \"mask\" marks what is trained on or "
                                 "what is not; give a loss_mask, with 1 for what is");
    Status status;
    NumberColumn columns[COLUMNS] = {
        {.field = field},
        {.field = "labels"},
        {.field = "attention_mask", .may_count = !reader->settings->legacy},
        {.field = "input_mask"},
        {.field = "loss_mask"},
        {.field = "completion_mask"},
        {.field = "assistant_masks"},
        {.field = "assistant_tokens_mask"}};
    reader->kind = DOCUMENT_TOKENS;
    for (int i = 0; i < COLUMNS - reader->settings->legacy; i++) {
        Value list = row_use(reader, row, columns[i].field);
        columns[i].is_mask = i >= FIRST_PADDING;
        TRY_OR_DONE(
            number_column_read(&list, i == IDS ? -1 : columns[IDS].values.count, &columns[i]));
        if (columns[i].values.items && (i == LABELS || i >= FIRST_LOSS))
            reader->kind = DOCUMENT_LABELLED;
    }
    status = add_tokens(reader, row, columns);
done:
    for (int i = 0; i < COLUMNS; i++)
        free(columns[i].values.items);
    return status;
}
