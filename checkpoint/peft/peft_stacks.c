#include "checkpoint/peft/peft_stacks.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"

Path peft_slice_module(const Tensor *stack, int slice) {
    Path name = hf_slice_name(stack, slice);
    *strrchr(name.text, '.') = '\0';
    return name;
}

Tensor peft_stack_in_file(const TensorTable *table, const Tensor *tensor, bool apart) {
    const Tensor *stack = &table->tensors[tensor->adapts];
    Tensor stored = *tensor;
    if (apart) {
        int halves = stack->in_hf.gated ? 2 : 1;
        stored.in_hf = stack->in_hf;
        stored.in_hf.run = tensor->rows / tensor->stack / halves;
        stored.columns /= tensor->kind == TENSOR_LORA_B ? halves : 1;
    } else if (tensor->kind == TENSOR_LORA_B) {
        stored.in_hf.run = stored.rows = tensor->rows / tensor->stack;
        stored.columns *= tensor->stack;
    }
    return stored;
}

static int64_t position_in(const Region *region, int64_t columns, int64_t offset) {
    return region_stretch(region, columns, offset).position;
}

/* Any expert's B is spread over all of the file's, so that is read a row at a time. */
static Status read_fused(const Import *import, const TensorTable *table, int index,
                         const Region *region, float *values) {
    const Tensor *b = &table->tensors[index], *stored = &import->table->tensors[index];
    const Box *box = &region->box;
    float *line = NEW(float, stored->columns);
    Status status = OK;
    for (int64_t output = 0; output < stored->rows && status == OK; output++) {
        Region row = {{hf_run(&table->tensors[b->adapts], output).row, 0, 1, stored->columns},
                      0,
                      stored->columns};
        status = import_read(import, index, &row, line);
        for (int64_t expert = 0; expert < b->stack; expert++) {
            int64_t start = (expert * stored->rows + output - box->row) * box->columns;
            int64_t end = min64(start + box->columns, region->first + region->count);
            for (int64_t at = max64(start, region->first); at < end; at++)
                values[at - region->first] = line[(box->column + at - start) * b->stack + expert];
        }
    }
    free(line);
    return status;
}

/* The gate's rows have the first half of the columns, and up's the second. */
static Status read_block_diagonal(const Import *import, int index, const Region *region,
                                  float *values) {
    const Tensor *stored = &import->table->tensors[index];
    const Box *box = &region->box;
    int64_t rank = stored->columns, first = box->row + region->first / box->columns;
    int64_t rows = box->row + divide_up(region->first + region->count, box->columns) - first;
    float *blocks = NEW(float, rows *rank);
    Status status =
        import_read(import, index, &(Region){{first, 0, rows, rank}, 0, rows * rank}, blocks);
    for (int64_t i = 0; i < region->count; i++) {
        int64_t position = position_in(region, 2 * rank, i);
        int64_t row = position / (2 * rank), column = position % (2 * rank);
        bool on_diagonal = row / stored->in_hf.run % 2 == column / rank;
        values[i] = on_diagonal ? blocks[(row - first) * rank + column % rank] : 0;
    }
    free(blocks);
    return status;
}

Status peft_stack_read_b(const Import *import, const TensorTable *table, int index,
                         const Region *region, float *values) {
    const HfLayout *in_file = &import->table->tensors[index].in_hf;
    if (!in_file->stack)
        return read_fused(import, table, index, region, values);
    return in_file->gated ? read_block_diagonal(import, index, region, values)
                          : import_read(import, index, region, values);
}

void peft_stack_write_b(const TensorTable *table, int index, const float *whole,
                        const Region *region, float *values) {
    const Tensor *b = &table->tensors[index];
    const HfLayout *stack = &table->tensors[b->adapts].in_hf;
    int64_t out = b->rows / b->stack, columns = b->columns * b->stack;
    for (int64_t i = 0; i < region->count; i++) {
        int64_t position = position_in(region, columns, i);
        int64_t output = position / columns, column = position % columns;
        if (stack->gated && stack->transposed) /* the file's gate and up alternate */
            output = output % 2 * (out / 2) + output / 2;
        values[i] = whole[(column % b->stack * out + output) * b->columns + column / b->stack];
    }
}
