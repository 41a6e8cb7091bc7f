#include "checkpoint/hf/export_weights.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"
#include "kernels/operations/compress.h"
#include "models/config/wrapper.h"

_Static_assert(4 * MODEL_MAX_WIDTH <= EXPORT_STRIPE, "a stripe holds a row of any tensor");

/* A packed matrix is the last three. */
typedef enum { ENTRY_VALUES, ENTRY_CARRIED, ENTRY_CODES, ENTRY_SCALES, ENTRY_SHAPE } EntryKind;

/* A tensor of the files. */
typedef struct {
    EntryKind kind;
    int tensor; /* its first part in the table, or its place among those that are carried */
    int slice;
    DType dtype; /* of values and scales */
    int64_t bytes;
    int element_bytes;
} Entry;

typedef struct {
    const ExportedModel *model;
    const ExportRequest *request;
    ExportWriter *output;
    HfWrapping wrapping;
    Entry *entries;
    int count;
    float *values;   /* [EXPORT_STRIPE] */
    float *gathered; /* [EXPORT_CHUNK] */
    void *converted; /* [EXPORT_CHUNK] */
} Writer;

static Status check_cancelled(const ExportRequest *request) {
    return request->cancelled && request->cancelled(request->context)
               ? fail(ERROR_SYSTEM, "it was interrupted")
               : OK;
}

static Status check_range(const Tensor *tensor, DType dtype, float value) {
    return dtype == DTYPE_F16 && f16_overflows(value)
               ? fail(ERROR_INPUT, "%s has a value of %g, which fp16 cannot hold; export in bf16",
                      tensor->name, value)
               : OK;
}

static Status fetch(Writer *writer, const Entry *entry, int part, const Region *region,
                    float *values) {
    int index = entry->tensor + part;
    TRY(check_cancelled(writer->request));
    TRY(writer->model->read(writer->model->context, 0, index, MASTER_SLOT, region, values));
    for (int64_t i = 0; entry->dtype == DTYPE_F16 && i < region->count; i++)
        TRY(check_range(&writer->model->table->tensors[index], entry->dtype, values[i]));
    return OK;
}

static Status emit(Writer *writer, DType dtype, const float *values, int64_t count) {
    for (int64_t done = 0; done < count; done += EXPORT_CHUNK) {
        int64_t part = min64(EXPORT_CHUNK, count - done);
        dtype_from_floats(dtype, writer->converted, values + done, part);
        TRY(export_writer_append(writer->output, writer->converted, part * dtype_size(dtype)));
    }
    return OK;
}

static Status refuse_non_finite(const Tensor *tensor) {
    return fail(ERROR_INPUT, "%s has a value that is not finite, which cannot be packed",
                tensor->name);
}

/* The codes take at most a quarter of the stripe, and their bytes follow them. */
static Status write_codes(Writer *writer, int index, int64_t row, int64_t rows) {
    const PackedWeights *packed = writer->model->packed;
    const Tensor *tensor = &writer->model->table->tensors[index];
    int64_t columns = tensor->columns, bytes = packed_row_bytes(&packed->scheme, columns);
    float *codes = writer->values;
    uint8_t *encoded = (uint8_t *)(codes + rows * columns);
    TRY(packed->read_codes(packed->context, index, row, rows, codes));
    for (int64_t i = 0; i < rows * columns; i++)
        if (isnan(codes[i]))
            return refuse_non_finite(tensor);
    for (int64_t i = 0; i < rows; i++)
        packed_encode_row(&packed->scheme, codes + i * columns, columns, encoded + i * bytes);
    return export_writer_append(writer->output, encoded, rows * bytes);
}

static Status write_scales(Writer *writer, DType dtype, int index, int64_t row, int64_t rows) {
    const PackedWeights *packed = writer->model->packed;
    const Tensor *tensor = &writer->model->table->tensors[index];
    int64_t count =
        file_shape_elements(packed_scales_shape(&packed->scheme, rows, tensor->columns));
    TRY(packed->read_scales(packed->context, index, row, rows, writer->values));
    for (int64_t i = 0; i < count; i++) {
        float amax = writer->values[i] * quantize_half_range(packed->scheme.bits);
        if (!isfinite(amax))
            return refuse_non_finite(tensor);
        TRY(check_range(tensor, dtype, amax));
    }
    return emit(writer, dtype, writer->values, count);
}

static Status write_packed_run(Writer *writer, const Entry *entry, int part, int64_t turn) {
    int index = entry->tensor + part;
    const Tensor *tensor = &writer->model->table->tensors[index];
    int64_t end = (turn + 1) * tensor->in_hf.run, most = max64(STATE_CHUNK / tensor->columns, 1);
    for (int64_t row = end - tensor->in_hf.run; row < end; row += most) {
        int64_t rows = min64(most, end - row);
        TRY(check_cancelled(writer->request));
        TRY(entry->kind == ENTRY_CODES ? write_codes(writer, index, row, rows)
                                       : write_scales(writer, entry->dtype, index, row, rows));
    }
    return OK;
}

/* One part's run of rows in one turn. */
static Status write_run(Writer *writer, const Entry *entry, int part, int64_t turn) {
    if (entry->kind != ENTRY_VALUES)
        return write_packed_run(writer, entry, part, turn);
    const Tensor *tensor = &writer->model->table->tensors[entry->tensor + part];
    int64_t run = tensor->in_hf.run * tensor->columns;
    for (int64_t done = 0; done < run; done += STATE_CHUNK) {
        Region region = {tensor_box(tensor), turn * run + done, min64(STATE_CHUNK, run - done)};
        TRY(fetch(writer, entry, part, &region, writer->values));
        TRY(emit(writer, entry->dtype, writer->values, region.count));
    }
    return OK;
}

static Status write_rows(Writer *writer, const Entry *entry) {
    const Tensor *tensor = &writer->model->table->tensors[entry->tensor];
    if (entry->slice != HF_WHOLE)
        return write_run(writer, entry, 0, entry->slice);
    for (int64_t turn = 0; turn < tensor->rows / tensor->in_hf.run; turn++)
        for (int part = 0; part < tensor->in_hf.parts; part++)
            TRY(write_run(writer, entry, part, turn));
    return OK;
}

/* Some columns of one matrix, as [rows, width]. A gate's rows come before up's even where the file
 * has them alternate. */
static Status fetch_stripe(Writer *writer, const Entry *entry, int64_t matrix, int64_t first,
                           int64_t width) {
    const Tensor *tensors = &writer->model->table->tensors[entry->tensor];
    for (int part = 0; part < tensors->in_hf.parts; part++) {
        const Tensor *tensor = &tensors[part];
        int64_t run = tensor->in_hf.run,
                rows = tensor->in_hf.stack ? tensor->rows / tensor->stack : tensor->rows;
        for (int64_t row = 0; row < rows; row += run)
            TRY(fetch(writer, entry, part,
                      &(Region){{matrix * rows + row, first, run, width}, 0, run * width},
                      writer->values +
                          (tensor->in_hf.stack ? row : hf_run(tensor, row).row) * width));
    }
    return OK;
}

static Status write_stripe(Writer *writer, const Entry *entry, int64_t rows, int64_t width) {
    bool alternate = writer->model->table->tensors[entry->tensor].in_hf.gated;
    int64_t count = 0;
    for (int64_t column = 0; column < width; column++)
        for (int64_t row = 0; row < rows; row++) {
            int64_t held = alternate ? row % 2 * (rows / 2) + row / 2 : row;
            writer->gathered[count++] = writer->values[held * width + column];
            if (count == EXPORT_CHUNK) {
                TRY(emit(writer, entry->dtype, writer->gathered, count));
                count = 0;
            }
        }
    return emit(writer, entry->dtype, writer->gathered, count);
}

static Status write_columns(Writer *writer, const Entry *entry) {
    const Tensor *tensor = &writer->model->table->tensors[entry->tensor];
    int64_t rows = hf_rows(tensor, HF_WHOLE), most = EXPORT_STRIPE / rows;
    for (int64_t matrix = 0; matrix < (tensor->in_hf.stack ? tensor->stack : 1); matrix++)
        for (int64_t first = 0; first < tensor->columns; first += most) {
            int64_t width = min64(most, tensor->columns - first);
            TRY(fetch_stripe(writer, entry, matrix, first, width));
            TRY(write_stripe(writer, entry, rows, width));
        }
    return OK;
}

static Status pass_on(void *context, const void *data, int64_t bytes) {
    Writer *writer = context;
    TRY(check_cancelled(writer->request));
    return export_writer_append(writer->output, data, bytes);
}

static Status write_entry(Writer *writer, const Entry *entry) {
    if (entry->kind == ENTRY_CARRIED)
        return carried_copy(writer->model->carried, entry->tensor, pass_on, writer);
    const Tensor *tensor = &writer->model->table->tensors[entry->tensor];
    if (entry->kind == ENTRY_SHAPE)
        return pass_on(writer, hf_shape(tensor, entry->slice).sizes, entry->bytes);
    return tensor->in_hf.transposed ? write_columns(writer, entry) : write_rows(writer, entry);
}

/* Of one that is not carried. */
static FileForm form_of(const ExportedModel *model, const Entry *entry) {
    FileShape shape = hf_shape(&model->table->tensors[entry->tensor], entry->slice);
    int64_t rows = shape.sizes[0], columns = shape.sizes[1];
    switch (entry->kind) {
    case ENTRY_CODES: return packed_codes_form(&model->packed->scheme, rows, columns);
    case ENTRY_SCALES:
        return file_form(packed_scales_shape(&model->packed->scheme, rows, columns), entry->dtype);
    case ENTRY_SHAPE: return PACKED_SHAPE_FORM;
    default: return file_form(shape, entry->dtype);
    }
}

static const char *suffix_of(const ExportedModel *model, EntryKind kind) {
    switch (kind) {
    case ENTRY_CODES: return packed_codes_suffix(&model->packed->scheme);
    case ENTRY_SCALES: return PACKED_SCALES;
    case ENTRY_SHAPE: return PACKED_SHAPE;
    default: return "";
    }
}

static Path name_of(const Writer *writer, const Entry *entry) {
    const TensorTable *table = writer->model->table;
    if (entry->kind == ENTRY_CARRIED)
        return path_format("%s", writer->model->carried->tensors[entry->tensor].name);
    Path name =
        path_format("%s%s", hf_slice_name(&table->tensors[entry->tensor], entry->slice).text,
                    suffix_of(writer->model, entry->kind));
    return hf_name_wrapped(table, hf_name_in_files(table, name.text).text, writer->wrapping);
}

static void describe(const Writer *writer, const Entry *entry, SafetensorsHeader *header) {
    const ExportedModel *model = writer->model;
    Path name = name_of(writer, entry);
    if (entry->kind == ENTRY_CARRIED)
        safetensors_add_entry(header, name.text, model->carried->tensors[entry->tensor].entry,
                              entry->bytes);
    else
        safetensors_add(header, name.text, form_of(model, entry));
}

/* Where the file that starts with entry `first` ends. */
static int file_end(const Writer *writer, int first) {
    int end = first;
    for (int64_t bytes = 0; end < writer->count; end++) {
        bytes += writer->entries[end].bytes;
        if (end > first && bytes > writer->request->max_file_bytes)
            break;
    }
    return end;
}

/* Wider types come first, so that every tensor is aligned for its own. The caller frees it. */
static Entry *in_file_order(const Writer *writer, int first, int end) {
    Entry *ordered = NEW(Entry, end - first), *next = ordered;
    for (int64_t size = sizeof(double); size > 0; size--)
        for (int i = first; i < end; i++)
            if (writer->entries[i].element_bytes == size)
                *next++ = writer->entries[i];
    return ordered;
}

static Status write_file(Writer *writer, const char *name, SafetensorsHeader header, int first,
                         int end) {
    Entry *entries = in_file_order(writer, first, end);
    for (int i = 0; i < end - first; i++)
        describe(writer, &entries[i], &header);
    int64_t bytes;
    char *text = safetensors_finish(&header, &bytes);
    Status status;
    TRY_OR_DONE(export_writer_add(writer->output, name, bytes + header.data_bytes));
    TRY_OR_DONE(export_writer_append(writer->output, text, bytes));
    for (int i = 0; i < end - first; i++)
        TRY_OR_DONE(write_entry(writer, &entries[i]));
done:
    free(entries);
    free(text);
    return status;
}

static Status write_index(Writer *writer, json_t *weight_map) {
    json_int_t parameters = tensor_table_parameters(writer->model->table), bytes = 0;
    for (int i = 0; i < writer->count; i++)
        bytes += writer->entries[i].bytes;
    return export_writer_put_json(writer->output, SAFETENSORS_INDEX_NAME,
                                  json_pack("{s:{s:I, s:I}, s:O}", "metadata", "total_parameters",
                                            parameters, "total_size", bytes, "weight_map",
                                            weight_map));
}

static void add_entry(Writer *writer, EntryKind kind, int index, int slice) {
    const Tensor *tensor = &writer->model->table->tensors[index];
    DType dtype = tensor->in_hf.fp32 ? DTYPE_F32 : writer->request->dtype;
    Entry entry = {.kind = kind, .tensor = index, .slice = slice, .dtype = dtype};
    FileForm form = form_of(writer->model, &entry);
    entry.bytes = file_form_bytes(form);
    entry.element_bytes = form.element_bytes;
    APPEND(writer->entries, writer->count) = entry;
}

static void add_packed(Writer *writer, int index, int slice) {
    add_entry(writer, ENTRY_CODES, index, slice);
    add_entry(writer, ENTRY_SCALES, index, slice);
    if (writer->model->packed->scheme.layout == PACKED_IN_WORDS)
        add_entry(writer, ENTRY_SHAPE, index, slice);
}

/* Only a module's matrix can be packed, so packed experts always lie apart. */
static void add_tensor(Writer *writer, int index) {
    const TensorTable *table = writer->model->table;
    const Tensor *tensor = &table->tensors[index];
    bool packed = writer->model->packed && is_compressible(table, tensor);
    int slices = packed || hf_is_published_apart(tensor) ? hf_slices(tensor) : 0;
    for (int slice = slices ? 0 : HF_WHOLE; slice < slices; slice++)
        if (packed)
            add_packed(writer, index, slice);
        else
            add_entry(writer, ENTRY_VALUES, index, slice);
}

static Writer writer_open(const ExportedModel *model, const ExportRequest *request,
                          ExportWriter *output) {
    Writer writer = {.model = model,
                     .request = request,
                     .output = output,
                     .values = NEW(float, EXPORT_STRIPE),
                     .gathered = NEW(float, EXPORT_CHUNK),
                     .converted = NEW(float, EXPORT_CHUNK)};
    const Tensor *tensors = model->table->tensors;
    for (int i = 0; i < model->table->count; i += tensors[i].in_hf.parts)
        add_tensor(&writer, i);
    for (int i = 0; model->carried && i < model->carried->count; i++)
        APPEND(writer.entries, writer.count) =
            (Entry){.kind = ENTRY_CARRIED,
                    .tensor = i,
                    .bytes = model->carried->tensors[i].bytes,
                    .element_bytes = model->carried->tensors[i].element_bytes};
    return writer;
}

static void writer_close(Writer *writer) {
    free(writer->entries);
    free(writer->values);
    free(writer->gathered);
    free(writer->converted);
}

/* The text model's names go with the towers', which are as the source had them. */
static HfWrapping wrapping_of(const ExportedModel *model) {
    const Wrapper *wrapper = wrapper_of(model->tokenizer->source_config);
    const Carried *carried = model->carried;
    const char *prefix = model->table->prefix;
    if (!wrapper)
        return HF_ALONE;
    bool is_new = carried->count && starts_with(carried->tensors->name, prefix);
    return wrapper->old_names && !is_new ? HF_WRAPPED_OLD : HF_WRAPPED;
}

Status export_weights(const ExportedModel *model, const ExportRequest *request,
                      ExportWriter *output) {
    Status status = OK;
    Writer writer = writer_open(model, request, output);
    writer.wrapping = wrapping_of(model);
    json_t *weight_map = json_object();
    int files = 0;
    for (int first = 0; first < writer.count; first = file_end(&writer, first))
        files++;
    for (int file = 1, first = 0, end; file <= files; file++, first = end) {
        Path name = files == 1 ? path_format(SAFETENSORS_NAME)
                               : path_format(SAFETENSORS_PART_NAME, file, files);
        end = file_end(&writer, first);
        for (int i = first; i < end; i++)
            json_object_set_new(weight_map, name_of(&writer, &writer.entries[i]).text,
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
    Status status = write_file(&writer, name, header, 0, writer.count);
    writer_close(&writer);
    return status;
}
