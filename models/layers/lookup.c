#include "models/layers/lookup.h"

/* To the rows of the ids from `first` to below `end`. */
static void add_to_rows(LookupRows rows, const Pass *pass, const void *d_out, Gradient gradient,
                        int64_t first, int64_t end) {
    void *d_table = dtype_at(gradient.dtype, gradient.data, (first - rows.first_id) * rows.width);
    pass->device->backend->embedding_backward(pass->device,
                                              &(EmbeddingBackward){.dtype = pass->dtype,
                                                                   .gradient_dtype = gradient.dtype,
                                                                   .tokens = pass->tokens,
                                                                   .width = rows.width,
                                                                   .first_id = first,
                                                                   .table_rows = end - first,
                                                                   .ids = pass_inputs(pass),
                                                                   .order = pass->batch.order,
                                                                   .d_out = d_out,
                                                                   .d_table = d_table});
}

void lookup_backward(LookupRows rows, const Pass *pass, const void *d_out, Gradient gradient) {
    int64_t first = rows.first_id, end = first + rows.count;
    if (!gradient.data)
        return;
    if (first <= rows.padding_id && rows.padding_id < end) {
        add_to_rows(rows, pass, d_out, gradient, first, rows.padding_id);
        first = rows.padding_id + 1;
    }
    add_to_rows(rows, pass, d_out, gradient, first, end);
}
