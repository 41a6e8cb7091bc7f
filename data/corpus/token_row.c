/* Rows that are already tokens. They are taken as they are: nothing is added to them. */
#include <stdlib.h>

#include "data/corpus/row_fields.h"

enum { IGNORED_LABEL = -100 };

typedef struct {
    const char *field;
    bool is_mask;
    bool may_count; /* a mask may number a packed row's documents: 1, 1, 2, 2, 0 */
    int64_t highest;
    Ids values;
} Column;

static Status add_number(void *context, const Value *item) {
    Column *column = context;
    long long place = column->values.count, number = item->number;
    if (item->kind != VALUE_INTEGER && !(column->is_mask && item->kind == VALUE_BOOLEAN))
        return fail(ERROR_INPUT, "%s[%lld] is not a whole number", column->field, place);
    if (column->is_mask ? number < 0 || number > 1 + column->highest * column->may_count
                        : llabs(number / 2) > INT32_MAX / 2)
        return fail(ERROR_INPUT, "%s[%lld] is %lld, %s", column->field, place, number,
                    column->is_mask ? "not 0 or 1" : "which is too large for an id");
    column->highest = max64(column->highest, number);
    ids_add(&column->values, (int32_t)number);
    return OK;
}

/* Leaves `values.items` NULL if the row has no such field. `count` is -1 for any number. */
static Status read_column(const Value *list, int64_t count, Column *column) {
    if (!value_is_given(list))
        return OK;
    if (list->kind != VALUE_LIST)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not a list of numbers", column->field,
                    value_described(list));
    ids_reserve(&column->values, max64(count, 0));
    TRY(value_each(list, add_number, column));
    if (count >= 0 && column->values.count != count)
        return fail(ERROR_INPUT, "%s has %lld entries for %lld ids", column->field,
                    (long long)column->values.count, (long long)count);
    return OK;
}

Status token_row_numbers(const Value *row, const char *field, Ids *numbers) {
    Column column = {.field = field};
    Value list = value_field(row, field);
    Status status = read_column(&list, -1, &column);
    *numbers = column.values;
    return status;
}

enum { IDS, LABELS, FIRST_PADDING, FIRST_LOSS = FIRST_PADDING + 2, COLUMNS = FIRST_LOSS + 4 };

static bool all_set(const Column *columns, int first, int end, int64_t place) {
    for (int i = first; i < end; i++)
        if (columns[i].values.items && !columns[i].values.items[place])
            return false;
    return true;
}

static Status add_token(RowReader *reader, const Column *columns, int64_t place) {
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

static Status add_tokens(RowReader *reader, const Value *row, const Column *columns) {
    if (!columns[IDS].values.items)
        return OK;
    Status status;
    int64_t count = columns[IDS].values.count, begun = reader->batch->ids.count;
    bool *kept = NEW(bool, count), *starts = NEW(bool, count), ended = false;
    for (int64_t place = 0; place < count; place++)
        kept[place] = all_set(columns, FIRST_PADDING, FIRST_LOSS, place);
    TRY_OR_DONE(token_row_starts(reader, row, &columns[FIRST_PADDING].values, kept, count, starts));
    for (int64_t place = 0; place < count; place++) {
        ended |= starts[place];
        if (!kept[place])
            continue;
        if (ended && reader->batch->ids.count > begun)
            rows_end_document(reader)->packed = true;
        ended = false;
        TRY_OR_DONE(add_token(reader, columns, place));
    }
done:
    free(kept);
    free(starts);
    return status;
}

Status token_row_read(RowReader *reader, const Value *row, const char *field) {
    if (value_field(row, "masked_lm_ids").kind || value_field(row, "masked_lm_positions").kind)
        return fail(ERROR_INPUT, "the ids are already masked for BERT (the row has masked_lm "
                                 "fields), so they are not the text; prepare the text itself");
    Value mask = value_field(row, "mask");
    if (value_has_any(&mask) && !reader->settings->legacy)
        return fail(ERROR_INPUT, "tools differ on whether \"mask\" marks what is trained on or "
                                 "what is not; give a loss_mask, with 1 for what is");
    Status status;
    Column columns[COLUMNS] = {{.field = field},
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
        TRY_OR_DONE(read_column(&list, i == IDS ? -1 : columns[IDS].values.count, &columns[i]));
        if (columns[i].values.items && (i == LABELS || i >= FIRST_LOSS))
            reader->kind = DOCUMENT_LABELLED;
    }
    status = add_tokens(reader, row, columns);
done:
    for (int i = 0; i < COLUMNS; i++)
        free(columns[i].values.items);
    return status;
}
