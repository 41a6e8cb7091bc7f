/* Tensors that came with a model and are no part of what is trained, such as a vision tower. They
 * are copied from file to file under their own names, byte for byte. One that is quantised becomes
 * bf16, since an export's quantization_config covers at most the blocks. */
#pragma once

#include "checkpoint/safetensors/quantized.h"

typedef struct {
    char *name;
    json_t *entry; /* its "dtype" and "shape" */
    int64_t bytes;
    int element_bytes;
    FilePlace place;
    Quantized *quantized; /* or NULL */
} CarriedTensor;

/* Zeroed, there are none. */
typedef struct {
    const WeightFiles *files;
    CarriedTensor *tensors;
    int count;
} Carried;

/* Adds one of the files' tensors. The files are the same for all, and must stay open. */
Status carried_add(Carried *carried, const WeightFiles *files, const Quantization *quantization,
                   const char *name);
void carried_free(Carried *carried);

typedef Status (*ByteSink)(void *context, const void *data, int64_t bytes);
/* Gives a tensor's bytes to `sink`, a block at a time. */
Status carried_copy(const Carried *carried, int index, ByteSink sink, void *context);
