/* Where a logical tensor lies in the tensor of Hugging Face's file that holds it. */
#pragma once

#include "checkpoint/hf/safetensors.h"
#include "shard/parallel/tensor_table.h"

/* The head's name inside transformers 5, whatever a family's files call it. */
#define HEAD_MODULE "lm_head"

static inline Path hf_name(const Tensor *tensor) {
    return path_format("%.*s", (int)strcspn(tensor->name, "["), tensor->name);
}

/* Of all the parts together, before any transposing. */
static inline int64_t hf_rows(const Tensor *tensor) {
    return tensor->rows * tensor->in_hf.parts;
}

/* Where one of the tensor's rows is among those. */
static inline int64_t hf_row(const Tensor *tensor, int64_t row) {
    const HfLayout *in_hf = &tensor->in_hf;
    return (row / in_hf->run * in_hf->parts + in_hf->part) * in_hf->run + row % in_hf->run;
}

static inline FileShape hf_shape(const Tensor *tensor) {
    if (tensor->in_hf.transposed)
        return (FileShape){tensor->columns, hf_rows(tensor)};
    return (FileShape){hf_rows(tensor), tensor->is_matrix ? tensor->columns : 0};
}
