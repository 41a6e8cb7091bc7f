#include "data/prepare/documents/token_bounds.h"

#include <stdlib.h>

#include "data/corpus/json/field_names.h"
#include "data/prepare/documents/number_column.h"
#include "data/prepare/documents/row_fields.h"

typedef struct {
    const bool *kept; /* [count]: not padding */
    bool *starts;     /* [count] */
    int64_t count;
} Packed;

/* TRL's lengths, or FlashAttention's running sums of them. They count the padding or they don't. */
static Status mark_by_lengths(const Packed *packed, const char *field, const Ids *values,
                              bool are_sums) {
    int64_t total = 0, unpadded = 0;
    for (int64_t i = 0; i < values->count; i++) {
        if (values->items[i] < (are_sums ? total : 0))
            return fail(ERROR_INPUT, "%s[%lld] gives a document a negative length", field,
                        (long long)i);
        total = values->items[i] + (are_sums ? 0 : total);
    }
    for (int64_t i = 0; i < packed->count; i++)
        unpadded += packed->kept[i];
    if (total != packed->count && total != unpadded)
        return fail(ERROR_INPUT, "%s accounts for %lld of the row's %lld ids", field,
                    (long long)total, (long long)unpadded);
    for (int64_t place = 0, seen = 0, end = 0, next = 0; place < packed->count; place++) {
        for (; next < values->count && end <= seen; next++) {
            packed->starts[place] = true;
            end = values->items[next] + (are_sums ? 0 : end);
        }
        seen += total == packed->count || packed->kept[place];
    }
    return OK;
}

/* A position is one more than the last within a document, and a document's number the same. */
static Status mark_by_steps(const Packed *packed, const char *field, const Ids *values, int step) {
    if (values->count != packed->count)
        return fail(ERROR_INPUT, "%s has %lld entries for %lld ids", field,
                    (long long)values->count, (long long)packed->count);
    for (int64_t place = 0, last = -1; place < packed->count; place++) {
        if (!packed->kept[place])
            continue;
        int64_t rise = last < 0 ? step : (int64_t)values->items[place] - values->items[last];
        if (step > 0 && rise > step)
            return fail(ERROR_INPUT, "%s[%lld] skips positions, which is not supported", field,
                        (long long)place);
        packed->starts[place] |= rise != step;
        last = place;
    }
    return OK;
}

static Status mark_by_field(RowReader *reader, const Value *row, const char *field,
                            const Packed *packed) {
    NumberColumn column = {.field = field};
    Value list = row_peek(reader, row, field);
    Status status = number_column_read(&list, -1, &column);
    Ids values = column.values;
    bool are_lengths = strncmp(field, "seq_len", 7) == 0, are_positions = strstr(field, "pos");
    bool are_starts = strcmp(field, "seq_start_id") == 0;
    bool are_sums = are_starts || strncmp(field, "cu_", 3) == 0;
    /* The other names are also given to where a text came from. */
    bool applies =
        are_lengths || are_sums || are_positions || (status == OK && values.count == packed->count);
    if (are_starts && values.items)
        ids_add(&values, (int32_t)packed->count);
    if (applies && status == OK && values.items)
        status = are_lengths || are_sums ? mark_by_lengths(packed, field, &values, are_sums)
                                         : mark_by_steps(packed, field, &values, are_positions);
    if (applies)
        row_use(reader, row, field);
    free(values.items);
    return applies ? status : OK;
}

Status token_bounds_find(RowReader *reader, const Value *row, const Ids *attention_mask,
                         const bool *kept, int64_t count, bool *starts) {
    static const char *const fields[] = {BOUNDARY_FIELDS};
    Packed packed = {kept, starts, count};
    if (reader->settings->legacy)
        return OK;
    if (attention_mask->items)
        TRY(mark_by_steps(&packed, "attention_mask", attention_mask, 0));
    for (int i = 0; i < COUNT_OF(fields); i++)
        TRY(mark_by_field(reader, row, fields[i], &packed));
    return OK;
}
