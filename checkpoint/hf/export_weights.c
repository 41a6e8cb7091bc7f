#include "checkpoint/hf/export_weights.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"

_Static_assert(4 * MODEL_MAX_WIDTH <= EXPORT_STRIPE, "a stripe holds a row of any tensor");

typedef struct {
    const ExportedModel *model;
    const ExportRequest *request;
    ExportWriter *output;
    float *values;   /* [EXPORT_STRIPE] */
    float *gathered; /* [EXPORT_CHUNK] */
    void *converted; /* [EXPORT_CHUNK] */
} Writer;

static Status fetch(Writer *writer, int index, const Region *region, float *values) {
    const ExportRequest *request = writer->request;
    if (request->cancelled && request->cancelled(request->context))
        return fail(ERROR_SYSTEM, "it was interrupted");
    TRY(writer->model->read(writer->model->context, 0, index, MASTER_SLOT, region, values));
    for (int64_t i = 0; request->dtype == DTYPE_F16 && i < region->count; i++)
        if (isfinite(values[i]) && fabsf(values[i]) >= 65520)
            return fail(ERROR_INPUT, "%s has a value of %g, which fp16 cannot hold; export in bf16",
                        writer->model->table->tensors[index].name, values[i]);
    return OK;
}

/* Writes every `stride`th value. */
static Status emit(Writer *writer, const float *values, int64_t count, int64_t stride) {
    DType dtype = writer->request->dtype;
    for (int64_t done = 0; done < count; done += EXPORT_CHUNK) {
        int64_t part = min64(EXPORT_CHUNK, count - done);
        for (int64_t i = 0; stride > 1 && i < part; i++)
            writer->gathered[i] = values[(done + i) * stride];
        dtype_from_floats(dtype, writer->converted, stride > 1 ? writer->gathered : values + done,
                          part);
        TRY(export_writer_append(writer->output, writer->converted, part * dtype_size(dtype)));
    }
    return OK;
}

/* `index` is that of a tensor's first part, here and below. */
static Status write_rows(Writer *writer, int index) {
    const Tensor *tensor = &writer->model->table->tensors[index];
    int64_t run = tensor->in_hf.run * tensor->columns;
    for (int64_t start = 0; start < tensor_elements(tensor); start += run)
        for (int part = 0; part < tensor->in_hf.parts; part++)
            for (int64_t done = 0; done < run; done += STATE_CHUNK) {
                Region region = {tensor_box(tensor), start + done, min64(STATE_CHUNK, run - done)};
                TRY(fetch(writer, index + part, &region, writer->values));
                TRY(emit(writer, writer->values, region.count, 1));
            }
    return OK;
}

static Status write_columns(Writer *writer, int index) {
    const Tensor *tensor = &writer->model->table->tensors[index];
    int64_t most = EXPORT_STRIPE / hf_rows(tensor), run = tensor->in_hf.run;
    for (int64_t first = 0; first < tensor->columns; first += most) {
        int64_t width = min64(most, tensor->columns - first);
        for (int part = 0; part < tensor->in_hf.parts; part++)
            for (int64_t row = 0; row < tensor->rows; row += run)
                TRY(fetch(writer, index + part, &(Region){{row, first, run, width}, 0, run * width},
                          writer->values + hf_row(tensor + part, row) * width));
        for (int64_t column = 0; column < width; column++)
            TRY(emit(writer, writer->values + column, hf_rows(tensor), width));
    }
    return OK;
}

/* Where the file that starts with tensor `first` ends. */
static int file_end(const Writer *writer, int first) {
    const TensorTable *table = writer->model->table;
    int end = first;
    for (int64_t bytes = 0; end < table->count; end += table->tensors[end].in_hf.parts) {
        const Tensor *tensor = &table->tensors[end];
        bytes += hf_rows(tensor) * tensor->columns * dtype_size(writer->request->dtype);
        if (end > first && bytes > writer->request->max_file_bytes)
            break;
    }
    return end;
}

static Status write_file(Writer *writer, const char *name, SafetensorsHeader header, int first,
                         int end) {
    const Tensor *tensors = writer->model->table->tensors;
    for (int i = first; i < end; i += tensors[i].in_hf.parts)
        safetensors_add(&header, hf_name(&tensors[i]).text, hf_shape(&tensors[i]),
                        writer->request->dtype);
    int64_t bytes;
    char *text = safetensors_finish(&header, &bytes);
    Status status;
    TRY_OR_DONE(export_writer_add(writer->output, name, bytes + header.data_bytes));
    TRY_OR_DONE(export_writer_append(writer->output, text, bytes));
    for (int i = first; i < end; i += tensors[i].in_hf.parts)
        TRY_OR_DONE(tensors[i].in_hf.transposed ? write_columns(writer, i) : write_rows(writer, i));
done:
    free(text);
    return status;
}

static Status write_index(Writer *writer, json_t *weight_map) {
    json_int_t parameters = tensor_table_parameters(writer->model->table);
    return export_writer_put_json(
        writer->output, SAFETENSORS_INDEX_NAME,
        json_pack("{s:{s:I, s:I}, s:O}", "metadata", "total_parameters", parameters, "total_size",
                  parameters * dtype_size(writer->request->dtype), "weight_map", weight_map));
}

static Writer writer_open(const ExportedModel *model, const ExportRequest *request,
                          ExportWriter *output) {
    return (Writer){model,
                    request,
                    output,
                    NEW(float, EXPORT_STRIPE),
                    NEW(float, EXPORT_CHUNK),
                    NEW(float, EXPORT_CHUNK)};
}

static void writer_close(Writer *writer) {
    free(writer->values);
    free(writer->gathered);
    free(writer->converted);
}

Status export_weights(const ExportedModel *model, const ExportRequest *request,
                      ExportWriter *output) {
    Status status = OK;
    Writer writer = writer_open(model, request, output);
    json_t *weight_map = json_object();
    int files = 0;
    for (int first = 0; first < model->table->count; first = file_end(&writer, first))
        files++;
    for (int file = 1, first = 0, end; file <= files; file++, first = end) {
        Path name = files == 1 ? path_format(SAFETENSORS_NAME)
                               : path_format(SAFETENSORS_PART_NAME, file, files);
        end = file_end(&writer, first);
        for (int i = first; i < end; i++)
            json_object_set_new(weight_map, hf_name(&model->table->tensors[i]).text,
                                json_string(name.text));
        TRY_OR_DONE(write_file(&writer, name.text, (SafetensorsHeader){0}, first, end));
    }
    if (files > 1)
        status = write_index(&writer, weight_map);
done:
    json_decref(weight_map);
    writer_close(&writer);
    return status;
}

Status export_weights_signed(const ExportedModel *model, const ExportRequest *request,
                             const char *name, ExportWriter *output) {
    Writer writer = writer_open(model, request, output);
    SafetensorsHeader header = {0};
    safetensors_sign(&header);
    Status status = write_file(&writer, name, header, 0, model->table->count);
    writer_close(&writer);
    return status;
}
