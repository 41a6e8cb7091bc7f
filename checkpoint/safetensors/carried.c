#include "checkpoint/safetensors/carried.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { BLOCK_BYTES = 1 << 20 };

Status carried_add(Carried *carried, const WeightFiles *files, const Quantization *quantization,
                   const char *name) {
    FileEntry entry = weight_files_find(files, name, "");
    carried->files = files;
    APPEND(carried->tensors, carried->count) =
        (CarriedTensor){.name = memory_format("%s", quantized_plain_name(quantization, name).text),
                        .bytes = entry.bytes,
                        .place = entry.place};
    CarriedTensor *tensor = &carried->tensors[carried->count - 1];
    TRY(quantized_locate(files, quantization, name, &tensor->quantized));
    if (!tensor->quantized) {
        tensor->entry = json_pack("{s:s, s:O}", "dtype", entry.dtype, "shape",
                                  json_object_get(entry.json, "shape"));
        return safetensors_check_any(entry.json, &tensor->element_bytes);
    }
    tensor->entry = safetensors_entry(tensor->quantized->shape, DTYPE_BF16);
    tensor->element_bytes = (int)dtype_size(DTYPE_BF16);
    tensor->bytes = file_shape_elements(tensor->quantized->shape) * tensor->element_bytes;
    return OK;
}

void carried_free(Carried *carried) {
    for (int i = 0; i < carried->count; i++) {
        free(carried->tensors[i].name);
        free(carried->tensors[i].quantized);
        json_decref(carried->tensors[i].entry);
    }
    free(carried->tensors);
    *carried = (Carried){0};
}

static Status read_block(const WeightFiles *files, const CarriedTensor *tensor, int64_t offset,
                         int64_t bytes, void *block) {
    if (!tensor->quantized) {
        TRY(weight_files_read(files, tensor->place, offset, block, bytes));
        return file_check_unchanged(&files->files[tensor->place.file]);
    }
    int64_t size = tensor->element_bytes;
    float *values = NEW(float, bytes / size);
    Status status = quantized_read(files, tensor->quantized, offset / size, bytes / size, values);
    dtype_from_floats(DTYPE_BF16, block, values, bytes / size);
    free(values);
    TRY(status);
    return quantized_check_unchanged(files, tensor->quantized);
}

Status carried_copy(const Carried *carried, int index, ByteSink sink, void *context) {
    const CarriedTensor *tensor = &carried->tensors[index];
    Status status = OK;
    char *block = NEW(char, min64(BLOCK_BYTES, tensor->bytes));
    for (int64_t done = 0; done < tensor->bytes; done += BLOCK_BYTES) {
        int64_t bytes = min64(BLOCK_BYTES, tensor->bytes - done);
        TRY_OR_DONE(read_block(carried->files, tensor, done, bytes, block));
        TRY_OR_DONE(sink(context, block, bytes));
    }
done:
    free(block);
    return status;
}
