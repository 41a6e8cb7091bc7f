/* A Hugging Face folder's weights: model.safetensors, or the files that its index lists. */
#pragma once

#include "checkpoint/safetensors/carried.h"
#include "checkpoint/safetensors/quantized.h"
#include "models/config/config.h"
#include "shard/parallel/tensor_table.h"

typedef struct StoredTensor {
    bool found;
    FilePlace place;
    DType dtype;
    Quantized *quantized;        /* NULL if it is not, and otherwise in place of the two above */
    struct StoredTensor *slices; /* NULL unless it is a stack that is kept apart, in these */
} StoredTensor;

typedef struct {
    const ModelConfig *config;
    const TensorTable *table;
    WeightFiles files;
    StoredTensor *tensors;  /* by the table's index; the parts of a fused one are all the same */
    StoredTensor tied_copy; /* a tied head that was saved as well */
    StoredTensor bias_copy; /* and its bias */
    bool lacks[HEAD_KINDS]; /* an encoder's heads of which the files have nothing */
    Carried carried;
} Import;

/* Every tensor of the table must be there with its shape, but for whole heads of an encoder.
 * Nothing else may be, but the family's known buffers and what is carried. Close it even if this
 * fails. */
Status import_open(const char *folder, const ModelConfig *config, const TensorTable *table,
                   Import *import);
/* The same for one file that has only some of the tensors, under other `names`, as they are in
 * memory: each has the index of its tensor's first part, or one of these. */
enum { IMPORT_TIED_COPY = -1, IMPORT_IGNORED = -2, IMPORT_BIAS_COPY = -3 };
/* Or this, for a slice of a stack. */
static inline int64_t import_slice_number(const TensorTable *table, int tensor, int slice) {
    return tensor + (slice + 1) * (int64_t)table->count;
}
Status import_open_some(const char *path, const json_t *names, const ModelConfig *config,
                        const TensorTable *table, Import *import);
void import_close(Import *import);
/* Whether a folder's weights have a tensor of that name. It fails where they cannot be listed. */
Status import_find(const char *folder, const char *name, bool *found);

static inline bool import_lacks(const Import *import, int tensor) {
    return !import->tensors[tensor].found && import->lacks[import->table->tensors[tensor].head];
}

/* Reads only the region's bytes, from any thread. Fails where a saved copy of a tied head differs
 * from the embedding, or where the file has been written to since it was opened. */
Status import_read(const Import *import, int tensor, const Region *region, float *values);
