/* Reading a region of a tensor that import.c has located. */
#include "checkpoint/hf/hf_layout.h"
#include "checkpoint/hf/import.h"
#include "models/config/family.h"

enum { READ_ELEMENTS = 1 << 14 };

/* At most READ_ELEMENTS. */
static Status read_values(const Import *import, const StoredTensor *stored, int64_t position,
                          int64_t count, float *values) {
    if (stored->quantized)
        return quantized_read(&import->files, stored->quantized, position, count, values);
    char raw[4 * READ_ELEMENTS];
    int64_t size = dtype_size(stored->dtype);
    TRY(weight_files_read(&import->files, stored->place, position * size, raw, count * size));
    dtype_to_floats(values, stored->dtype, raw, count);
    return OK;
}

static Status check_tied_copy(const Import *import, int index, int64_t position, int64_t count,
                              const float *values) {
    float copy[READ_ELEMENTS];
    const StoredTensor *stored =
        index == EMBEDDING_TENSOR ? &import->tied_copy : &import->bias_copy;
    if (!stored->found)
        return OK;
    TRY(read_values(import, stored, position, count, copy));
    if (memcmp((const void *)copy, (const void *)values, (size_t)count * sizeof *copy) == 0)
        return OK;
    if (model_is_encoder(import->config))
        return fail(
            ERROR_INPUT, "%s: %s.%s differs from %s, which it is tied to",
            import->files.files[stored->place.file].path, import->config->family->names->head,
            index == EMBEDDING_TENSOR ? "weight" : "bias", import->table->tensors[index].name);
    return fail(ERROR_INPUT,
                "%s: %s.weight differs from the embedding that it is tied to; set "
                "tie_word_embeddings to false",
                import->files.files[stored->place.file].path, import->config->family->names->head);
}

/* Of a region within one slice, if the tensor is in slices. */
static Status read_rows(const Import *import, int index, const StoredTensor *stored,
                        const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    int64_t columns = tensor->columns, rows = hf_rows(tensor, HF_WHOLE);
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        int64_t row = stretch.position / columns, column = stretch.position % columns;
        HfRun run = hf_run(tensor, row);
        int64_t stored_row =
            import->tensors[index].slices ? row % tensor->in_hf.run : run.matrix * rows + run.row;
        int64_t position = stored_row * columns + column;
        count = min64(min64(stretch.count, READ_ELEMENTS),
                      (run.step == 1 ? run.count : 1) * columns - column);
        TRY(read_values(import, stored, position, count, values + done));
        if (index == EMBEDDING_TENSOR || index == import->table->head_bias)
            TRY(check_tied_copy(import, index, position, count, values + done));
    }
    return OK;
}

/* In a transposed tensor it is a column that is contiguous. Rows and columns count in the box. */
static Status read_columns(const Import *import, int index, const StoredTensor *stored,
                           const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    const Box *box = &region->box;
    int64_t rows = hf_rows(tensor, HF_WHOLE);
    float read[READ_ELEMENTS];
    for (int64_t column = 0; column < box->columns; column++) {
        int64_t row = divide_up(region->first - column, box->columns),
                end = divide_up(region->first + region->count - column, box->columns);
        for (int64_t count; row < end; row += count) {
            HfRun run = hf_run(tensor, box->row + row);
            count = min64(min64(end - row, READ_ELEMENTS / run.step), run.count);
            TRY(read_values(import, stored,
                            (run.matrix * tensor->columns + box->column + column) * rows + run.row,
                            (count - 1) * run.step + 1, read));
            for (int64_t i = 0; i < count; i++)
                values[(row + i) * box->columns + column - region->first] = read[i * run.step];
        }
    }
    return OK;
}

static Status read_stored(const Import *import, int index, const StoredTensor *stored,
                          const Region *region, float *values) {
    Status status = import->table->tensors[index].in_hf.transposed &&
                            !quantized_is_turned_back(stored->quantized)
                        ? read_columns(import, index, stored, region, values)
                        : read_rows(import, index, stored, region, values);
    TRY(stored->quantized ? quantized_check_unchanged(&import->files, stored->quantized)
                          : file_check_unchanged(&import->files.files[stored->place.file]));
    return status;
}

Status import_read(const Import *import, int tensor, const Region *region, float *values) {
    const StoredTensor *stored = &import->tensors[tensor];
    if (!stored->slices)
        return read_stored(import, tensor, stored, region, values);
    const Box *box = &region->box;
    int64_t rows = import->table->tensors[tensor].in_hf.run, end = region->first + region->count;
    for (Region part = *region; part.first < end; part.first += part.count) {
        int64_t slice = (box->row + part.first / box->columns) / rows;
        part.count = min64(end, ((slice + 1) * rows - box->row) * box->columns) - part.first;
        TRY(read_stored(import, tensor, &stored->slices[slice], &part,
                        values + (part.first - region->first)));
    }
    return OK;
}
