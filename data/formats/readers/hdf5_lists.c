#include "data/formats/readers/hdf5_lists.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"
#include "data/formats/readers/hdf5_heap.h"

enum { MAX_LIST = 1 << 16 };

Status hdf5_lists_check(const Hdf5Array *array) {
    if (array->dimensions > (array->ragged ? 1 : 2))
        return fail(ERROR_INPUT, "/%s has %d dimensions", array->name, array->dimensions);
    if (array->dimensions == 2 && array->columns > MAX_LIST)
        return fail(ERROR_INPUT, "the rows of /%s are over %d long", array->name, MAX_LIST);
    return OK;
}

int64_t hdf5_lists_count(const Hdf5Array *array) {
    return array->dimensions == 1 ? array->columns : array->rows;
}

void hdf5_lists_free(Hdf5Lists *lists) {
    free(lists->values);
    free(lists->starts);
    *lists = (Hdf5Lists){0};
}

static Status read_references(const Hdf5Array *array, Span rows, ListReference *references) {
    TRY(hdf5_heap_references(array, rows, references));
    for (int64_t i = 0; i < rows.count; i++)
        if (references[i].length > MAX_LIST)
            return fail(ERROR_INPUT, "row %lld of /%s is over %d long", (long long)(rows.first + i),
                        array->name, MAX_LIST);
    return OK;
}

static Status read_ragged(const Hdf5Array *array, Span rows, Hdf5Lists *lists) {
    Status status;
    Hdf5Heap heap;
    int width = array->type.width;
    ListReference *references = NEW(ListReference, rows.count);
    TRY_OR_DONE(hdf5_heap_open(array, &heap));
    TRY_OR_DONE(read_references(array, rows, references));
    for (int64_t i = 0; i < rows.count; i++)
        lists->starts[i + 1] = lists->starts[i] + references[i].length;
    lists->values = NEW(int64_t, lists->starts[rows.count]);
    for (int64_t i = 0; i < rows.count; i++)
        TRY_OR_DONE(error_context(hdf5_heap_read(&heap, references[i], width,
                                                 (char *)lists->values + lists->starts[i] * width),
                                  "row %lld of /%s", (long long)(rows.first + i), array->name));
    integers_widen(array->type, lists->values, lists->starts[rows.count]);
done:
    hdf5_heap_close(&heap);
    free(references);
    return status;
}

Status hdf5_lists_read(const Hdf5Array *array, Span rows, Hdf5Lists *lists) {
    hdf5_lists_free(lists);
    lists->starts = NEW(int64_t, rows.count + 1);
    if (array->ragged)
        return read_ragged(array, rows, lists);
    int64_t width = array->dimensions == 1 ? 1 : array->columns;
    for (int64_t i = 0; i <= rows.count; i++)
        lists->starts[i] = i * width;
    lists->values = NEW(int64_t, rows.count * width);
    return hdf5_array_read(array, 0, rows.first * width, rows.count * width, lists->values);
}

Status hdf5_lists_measure(const Hdf5Array *array, Span rows, int64_t *lengths) {
    ListReference *references = NEW(ListReference, rows.count);
    Status status = read_references(array, rows, references);
    for (int64_t i = 0; i < rows.count; i++)
        lengths[i] = references[i].length;
    free(references);
    return status;
}
