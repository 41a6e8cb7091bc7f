#include "kernels/cpu/padded_groups.h"

enum { GRANULE = 64, TALLEST = 8 * GRANULE };

/* The two matrices that have a group's rows are a, and b or c. These are their widths. */
static int64_t a_width(const Matmul *op) {
    return op->a.transposed ? op->m : op->k;
}

static int64_t block_rows(const Matmul *op) {
    int64_t row_bytes = (a_width(op) + op->n) * dtype_size(op->a.dtype);
    return min64(PADDED_GROUPS_BYTES / row_bytes / GRANULE * GRANULE, TALLEST);
}

bool padded_groups_suit(const GroupedMatmul *op, int64_t fewest_rows) {
    const Matmul *all = &op->matmul;
    int64_t used = 0, most = 0;
    for (int64_t group = 0; group < op->groups.count; group++) {
        used += op->groups.sizes[group] > 0;
        most = max64(most, op->groups.sizes[group]);
    }
    bool dense = all->a.stride == a_width(all) && all->c_stride == all->n &&
                 (!all->a.transposed || all->b.stride == all->n);
    /* A sum over several blocks would be rounded after each. */
    bool exact = all->a.transposed ? all->c_dtype == DTYPE_F32 || most <= block_rows(all)
                                   : all->c_dtype == all->a.dtype && !all->accumulate;
    return dense && exact && min64(a_width(all), all->n) >= GRANULE && block_rows(all) > 0 &&
           row_groups_total(op->groups) >= fewest_rows * max64(used, 1);
}

static void *pad(const MatmulOperand *operand, int64_t rows, int64_t padded, char *room) {
    const size_t row = (size_t)(operand->stride * dtype_size(operand->dtype));
    memcpy(room, operand->data, (size_t)rows * row);
    memset(room + (size_t)rows * row, 0, (size_t)(padded - rows) * row);
    return room;
}

static void multiply_block(Device *device, Matmul block, int64_t rows, char *room) {
    const int64_t padded = round_up(rows, GRANULE), size = dtype_size(block.a.dtype);
    char *second = room + padded * block.a.stride * size;
    void *result = block.c;
    *(block.a.transposed ? &block.k : &block.m) = padded;
    if (rows < padded) {
        block.a.data = pad(&block.a, rows, padded, room);
        if (block.a.transposed)
            block.b.data = pad(&block.b, rows, padded, second);
        else
            block.c = second;
    }
    device->backend->matmul(device, &block);
    if (block.c != result)
        memcpy(result, block.c, (size_t)(rows * block.n * size));
}

void padded_groups_multiply(Device *device, const GroupedMatmul *op, void *room) {
    const Matmul *all = &op->matmul;
    const int64_t tallest = block_rows(all);
    for (int64_t group = 0, first = 0; group < op->groups.count;
         first += op->groups.sizes[group++]) {
        const int64_t rows = op->groups.sizes[group];
        void *c = grouped_matmul_part(op, group, first).c;
        if (rows == 0 && grouped_matmul_writes(op, group))
            device->backend->zero(device, STREAM_COMPUTE, c,
                                  all->m * all->n * dtype_size(all->c_dtype));
        for (int64_t done = 0; done < rows; done += tallest) {
            Matmul block = grouped_matmul_part(op, group, first + done);
            block.accumulate |= all->a.transposed && done > 0;
            multiply_block(device, block, min64(tallest, rows - done), room);
        }
        if (op->bias && rows > 0)
            device->backend->add_rows(device, &(AddRows){.dtype = all->c_dtype,
                                                         .tokens = rows,
                                                         .width = all->n,
                                                         .period = 1,
                                                         .in = c,
                                                         .rows = grouped_matmul_bias(op, group),
                                                         .out = c});
    }
}
