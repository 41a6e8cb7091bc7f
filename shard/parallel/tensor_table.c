#include "shard/parallel/tensor_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

Stretch region_stretch(const Region *region, int64_t columns, int64_t offset) {
    const Box *box = &region->box;
    int64_t row = (region->first + offset) / box->columns,
            column = (region->first + offset) % box->columns;
    int64_t left = region->count - offset;
    return (Stretch){offset, (box->row + row) * columns + box->column + column,
                     box->columns == columns ? left : min64(left, box->columns - column)};
}

int tensor_table_find(const TensorTable *table, const char *name, int hint) {
    for (int i = 0; i < table->count; i++) {
        int index = (hint + i) % table->count;
        if (strcmp(table->tensors[index].name, name) == 0)
            return index;
    }
    return NO_TENSOR;
}

int64_t tensor_table_parameters(const TensorTable *table) {
    int64_t total = 0;
    for (int i = 0; i < table->count; i++)
        if (table->tensors[i].kind == TENSOR_PLAIN && !table->tensors[i].is_buffer)
            total += tensor_elements(&table->tensors[i]);
    return total;
}

int64_t tensor_table_experts(const TensorTable *table) {
    for (int i = 0; i < table->count; i++)
        if (table->tensors[i].split == SPLIT_EXPERTS)
            return table->tensors[i].stack;
    return 0;
}

const Tensor *tensor_table_find_undivided(const TensorTable *table, int64_t run) {
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (is_compressible(table, tensor) && tensor->columns % run != 0)
            return tensor;
    return NULL;
}

void tensor_table_free(TensorTable *table) {
    free(table->tensors);
    *table = (TensorTable){0};
}
