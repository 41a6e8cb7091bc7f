#include "checkpoint/peft/merge.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/export.h"
#include "models/adapter.h"
#include "models/units/decoder.h"

/* One of the adapter's tensors, kept whole while the tensor that it adapts is being read. */
typedef struct {
    int tensor;
    float *values;
} Held;

typedef struct {
    const ExportedModel *adapted;
    TensorTable table; /* without the adapter */
    Held a, b[MAX_LINEAR_PARTS], rows;
    float *delta; /* one row's */
} Merge;

int64_t merge_bytes(const TensorTable *table) {
    int64_t largest[] = {
        [TENSOR_PLAIN] = 0, [TENSOR_LORA_A] = 0, [TENSOR_LORA_B] = 0, [TENSOR_TOKEN_ROWS] = 0};
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        largest[tensor->kind] = max64(largest[tensor->kind], tensor_elements(tensor));
    return (largest[TENSOR_LORA_A] + MAX_LINEAR_PARTS * largest[TENSOR_LORA_B] +
            largest[TENSOR_TOKEN_ROWS]) *
           (int64_t)sizeof(float);
}

static Status hold(const Merge *merge, int index, Held *held) {
    const ExportedModel *model = merge->adapted;
    const Tensor *tensor = &model->table->tensors[index];
    if (held->values && held->tensor == index)
        return OK;
    held->tensor = NO_TENSOR;
    held->values = memory_resize(held->values, tensor_elements(tensor), sizeof(float));
    TRY(model->read(model->context, 0, index, MASTER_SLOT,
                    &(Region){tensor_box(tensor), 0, tensor_elements(tensor)}, held->values));
    held->tensor = index;
    return OK;
}

/* An adapter's tensors follow those that they adapt, within the unit. */
static int adapter_of(const TensorTable *table, int index, TensorKind kind) {
    for (int i = index + 1;
         i < table->count && table->tensors[i].unit == table->tensors[index].unit; i++)
        if (table->tensors[i].kind == kind && table->tensors[i].adapts == index)
            return i;
    return NO_TENSOR;
}

/* For `count` elements of the tensor, within one of its rows. */
static void add_product(const Merge *merge, const Tensor *tensor, const float *b, int64_t position,
                        int64_t count, float *values) {
    const LoraConfig *lora = &merge->adapted->config->lora;
    int64_t rank = lora_size(lora, tensor).rank, columns = tensor->columns,
            row = position / columns;
    int64_t expert = tensor->stack ? row / (tensor->rows / tensor->stack) : 0;
    const float *b_row = b + row * rank;
    const float *a = merge->a.values + expert * rank * columns + position % columns;
    float *restrict delta = merge->delta, scale = (float)lora_scale(lora, tensor);
    memset(delta, 0, (size_t)count * sizeof *delta);
    for (int64_t k = 0; k < rank; k++) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            delta[i] += b_row[k] * a[k * columns + i];
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        values[i] += scale * delta[i];
}

static Status read_merged(void *context, int thread, int plain, const char *slot,
                          const Region *region, float *values) {
    Merge *merge = context;
    const ExportedModel *model = merge->adapted;
    const TensorTable *table = model->table;
    const LoraConfig *lora = &model->config->lora;
    int index = tensor_table_find(table, merge->table.tensors[plain].name, plain);
    TRY(model->read(model->context, thread, index, slot, region, values));

    const Tensor *tensor = &table->tensors[index];
    int a = adapter_of(table, index - tensor->in_hf.part, TENSOR_LORA_A);
    int rows = adapter_of(table, index, TENSOR_TOKEN_ROWS);
    Held *b = &merge->b[tensor->in_hf.part];
    if (a != NO_TENSOR) {
        TRY(hold(merge, a, &merge->a));
        TRY(hold(merge, adapter_of(table, index, TENSOR_LORA_B), b));
    } else if (rows != NO_TENSOR) {
        TRY(hold(merge, rows, &merge->rows));
    } else {
        return OK;
    }
    int64_t columns = tensor->columns;
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        int64_t row = stretch.position / columns, column = stretch.position % columns, own;
        count = min64(stretch.count, columns - column);
        if (a != NO_TENSOR)
            add_product(merge, tensor, b->values, stretch.position, count, values + done);
        else if ((own = adapter_token_row(lora, row)) >= 0)
            memcpy(values + done, merge->rows.values + own * columns + column,
                   (size_t)count * sizeof *values);
    }
    return OK;
}

Status merge_export(const ExportedModel *adapted, const ExportRequest *request) {
    ModelConfig config = model_without_adapter(adapted->config);
    Merge merge = {.adapted = adapted};
    model_tensors(&config, &merge.table);
    int64_t widest = 0;
    for (int i = 0; i < merge.table.count; i++)
        widest = max64(widest, merge.table.tensors[i].columns);
    merge.delta = NEW(float, widest);

    Status status = export_model(&(ExportedModel){.name = adapted->name,
                                                  .line = adapted->line,
                                                  .step = adapted->step,
                                                  .config = &config,
                                                  .table = &merge.table,
                                                  .tokenizer = adapted->tokenizer,
                                                  .carried = adapted->carried,
                                                  .read = read_merged,
                                                  .context = &merge},
                                 request);
    free(merge.delta);
    free(merge.rows.values);
    free(merge.a.values);
    for (int part = 0; part < MAX_LINEAR_PARTS; part++)
        free(merge.b[part].values);
    tensor_table_free(&merge.table);
    return status;
}
