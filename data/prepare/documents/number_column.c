#include "data/prepare/documents/number_column.h"

#include <stdlib.h>

#include "base/numbers.h"

static Status add_number(void *context, const Value *item) {
    NumberColumn *column = context;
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

Status number_column_read(const Value *list, int64_t count, NumberColumn *column) {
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
