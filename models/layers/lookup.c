#include "models/layers/lookup.h"

/* To the rows of the ids from `first` to below `end`. */
static void add_to_rows(Lookups lookups, LookupRows rows, const Pass *pass, const void *d_out,
                        Gradient gradient, int64_t first, int64_t end) {
    void *d_table = dtype_at(gradient.dtype, gradient.data, (first - rows.first_id) * rows.width);
    pass->device->backend->embedding_backward(pass->device,
                                              &(EmbeddingBackward){.dtype = pass->dtype,
                                                                   .gradient_dtype = gradient.dtype,
                                                                   .tokens = lookups.count,
                                                                   .width = rows.width,
                                                                   .first_id = first,
                                                                   .table_rows = end - first,
                                                                   .ids = lookups.ids,
                                                                   .order = lookups.order,
                                                                   .d_out = d_out,
                                                                   .d_table = d_table});
}

void lookups_backward(Lookups lookups, LookupRows rows, const Pass *pass, const void *d_out,
                      Gradient gradient) {
    int64_t first = rows.first_id, end = first + rows.count;
    if (!gradient.data)
        return;
    if (first <= rows.padding_id && rows.padding_id < end) {
        add_to_rows(lookups, rows, pass, d_out, gradient, first, rows.padding_id);
        first = rows.padding_id + 1;
    }
    add_to_rows(lookups, rows, pass, d_out, gradient, first, end);
}

void lookup_backward(LookupRows rows, const Pass *pass, const void *d_out, Gradient gradient) {
    lookups_backward((Lookups){pass->tokens, pass_inputs(pass), pass->batch.order}, rows, pass,
                     d_out, gradient);
}

void lookup_zero_rows(const Pass *pass, Gradient gradient, int64_t width, int64_t first,
                      int64_t end) {
    if (gradient.data && !gradient.accumulate && first < end)
        pass->device->backend->zero(pass->device, STREAM_COMPUTE,
                                    dtype_at(gradient.dtype, gradient.data, first * width),
                                    (end - first) * width * dtype_size(gradient.dtype));
}
