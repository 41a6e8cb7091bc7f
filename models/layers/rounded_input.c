#include "models/layers/rounded_input.h"

InputRounding input_rounding_of(const ModelConfig *config, const TensorTable *table, int weight) {
    const Tensor *tensor = &table->tensors[weight];
    if (!config->compression.activation_bits || !is_compressible(table, tensor))
        return INPUT_UNROUNDED;
    return tensor->split == SPLIT_COLUMNS ? INPUT_SPLIT : INPUT_WHOLE;
}

/* A reference that is the model without its adapter is as it came, which rounded none. */
const void *rounded_input(InputRounding rounding, const Pass *pass, int64_t rows, int64_t width,
                          const void *x) {
    const RoundingScratch *scratch = &pass->scratch->rounding;
    if (rounding == INPUT_UNROUNDED || !scratch->bits || pass->batch.without_lora || rows == 0)
        return x;
    Device *device = pass->device;
    Compress op = {.dtype = pass->dtype,
                   .bits = scratch->bits,
                   .count = rows * width,
                   .columns = width,
                   .group = width,
                   .in = x,
                   .out = scratch->values,
                   .row_groups = 1};
    Collective *sharers = pass_mesh(pass)->groups[GROUP_TENSOR];
    if (rounding == INPUT_SPLIT && sharers) {
        op.amaxes = scratch->amaxes;
        device->backend->group_amax(device, &op);
        tensor_parallel_finish(pass->parallel);
        collective_all_max(sharers, rows, op.amaxes);
    }
    device->backend->compress(device, &op);
    return op.out;
}

int64_t rounded_input_bytes_sent(InputRounding rounding, int64_t rows, int tensor_ranks) {
    return rounding == INPUT_SPLIT
               ? 2 * (tensor_ranks - 1) * divide_up(rows, tensor_ranks) * (int64_t)sizeof(float)
               : 0;
}
