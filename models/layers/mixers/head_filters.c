#include "models/layers/mixers/head_filters.h"

/* The whole weight as one token's row. */
static HeadColumns row_of(HeadFilters filters) {
    HeadColumns row = filters.exchange->inputs;
    row.part_count = filters.parts;
    row.stride *= filters.taps;
    for (int part = 0; part < row.part_count; part++) {
        row.columns[part] *= filters.taps;
        row.sizes[part] *= filters.taps;
    }
    return row;
}

/* Of the packed weight, those that belong to the ranks before this one. */
static int64_t elements_before(HeadFilters filters, int rank) {
    HeadColumns row = row_of(filters);
    return packed_width(&row, head_split_share(&row.split, 0, rank));
}

/* The room for the packed weight, and the same again after it for its gradient. */
static int64_t room_bytes(HeadFilters filters) {
    return elements_before(filters, filters.exchange->ranks) * (int64_t)sizeof(float);
}

static void *gradient_room(HeadFilters filters, const BlockBuffers *saved) {
    return (char *)saved->buffers[SAVED_PACKED] + room_bytes(filters);
}

void head_filters_need_bytes(HeadFilters filters, int64_t bytes[SAVED_COUNT]) {
    if (filters.exchange->ranks > 1)
        saved_need(bytes, SAVED_PACKED, 2 * room_bytes(filters));
}

const void *head_filters_weight(HeadFilters filters, const Params *params, const Pass *pass,
                                const BlockBuffers *saved) {
    const void *weight = params_weight(params, filters.tensor);
    if (filters.exchange->ranks == 1)
        return weight;
    HeadPacking op = {.dtype = pass->dtype,
                      .tokens = 1,
                      .row = row_of(filters),
                      .rows = (void *)weight,
                      .packed = saved->buffers[SAVED_PACKED]};
    pass->device->backend->pack_heads(pass->device, &op);
    return dtype_at(op.dtype, op.packed, elements_before(filters, filters.exchange->rank));
}

Gradient head_filters_open_gradient(HeadFilters filters, const Params *params, const Pass *pass,
                                    const BlockBuffers *saved) {
    Gradient whole = params_gradient(params, filters.tensor);
    if (filters.exchange->ranks == 1 || !whole.data)
        return whole;
    void *packed = gradient_room(filters, saved);
    pass->device->backend->zero(pass->device, STREAM_COMPUTE, packed, room_bytes(filters));
    return (Gradient){
        .data = dtype_at(whole.dtype, packed, elements_before(filters, filters.exchange->rank)),
        .dtype = whole.dtype};
}

void head_filters_close_gradient(HeadFilters filters, const Params *params, const Pass *pass,
                                 const BlockBuffers *saved) {
    Gradient whole = params_gradient(params, filters.tensor);
    if (filters.exchange->ranks == 1 || !whole.data)
        return;
    pass->device->backend->unpack_heads(pass->device,
                                        &(HeadPacking){.dtype = whole.dtype,
                                                       .tokens = 1,
                                                       .row = row_of(filters),
                                                       .rows = whole.data,
                                                       .packed = gradient_room(filters, saved),
                                                       .accumulate = whole.accumulate});
}
