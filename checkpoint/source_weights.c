#include "checkpoint/source_weights.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "checkpoint/sharded/manifest_model.h"
#include "models/adapter.h"
#include "models/layers/params.h"

/* In the record of a base of which only some layers are used. */
#define KEPT_LAYERS_KEY "kept_layers"

static Checkpoint *top_checkpoint(ModelSource *source) {
    return source->resumed ? source->resumed : &source->partial;
}

/* Each stretch is cut where one layer's values end. */
static Status read_kept_layers(ModelSource *source, const TensorPlace *place, int thread,
                               const Region *region, float *values) {
    const Tensor *whole = &source->base.table.tensors[place->index];
    int64_t columns =
        place->layer_columns ? source->kept.count * place->layer_columns : whole->columns;
    int64_t each = place->layer_columns ? place->layer_columns : place->layer_rows * columns;
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        int64_t piece = stretch.position / each, within = stretch.position % each;
        int64_t from = piece / source->kept.count * source->base.config.layers +
                       source->kept.layers[piece % source->kept.count];
        count = min64(stretch.count, each - within);
        TRY(whole_model_read(&source->base, thread, place->index,
                             &(Region){tensor_box(whole), from * each + within, count},
                             values + done));
    }
    return OK;
}

static Status read_place(ModelSource *source, const TensorPlace *place, int thread,
                         const char *slot, const Region *region, float *values) {
    if (place->layer_rows || place->layer_columns)
        return read_kept_layers(source, place, thread, region, values);
    switch (place->layer) {
    case PLACE_CHECKPOINT:
        return checkpoint_read(top_checkpoint(source), thread, place->index, slot, region, values);
    case PLACE_PEFT: return peft_read(&source->peft, place->index, region, values);
    default: return whole_model_read(&source->base, thread, place->index, region, values);
    }
}

/* A head that an adapter has parted from the embedding begins as the base's embedding. Of all
 * tensors, only those that give the layers' own inputs shrink when layers are left out. */
static TensorPlace place_in_base(const ModelSource *source, int index) {
    const TensorTable *base = &source->base.table;
    const Tensor *tensor = &source->table.tensors[index];
    Path name = kept_layers_whole_name(&source->kept, &source->config, tensor->name);
    int found = index == source->table.head ? base->head : tensor_table_find(base, name.text, 0);
    TensorPlace place = {.layer = PLACE_BASE, .index = found};
    if (found == NO_TENSOR)
        return place;
    const Tensor *whole = &base->tensors[found];
    place.layer_rows = whole->rows > tensor->rows ? source->config.layer_input_size : 0;
    place.layer_columns = whole->columns > tensor->columns ? source->config.layer_input_size : 0;
    place.rows = min64(whole->rows, tensor->rows);
    return place;
}

static TensorPlace place_of(ModelSource *source, int index) {
    const Checkpoint *checkpoint = top_checkpoint(source);
    const TensorTable *top = checkpoint->manifest ? &checkpoint->table : &source->peft.table;
    const char *name = source->table.tensors[index].name;
    int found = tensor_table_find(top, name, index);
    if (found != NO_TENSOR && top->tensors[found].storage == STORAGE_OWN)
        return (TensorPlace){.layer = checkpoint->manifest ? PLACE_CHECKPOINT : PLACE_PEFT,
                             .index = found,
                             .rows = top->tensors[found].rows};
    const Tensor *tensor = &source->table.tensors[index];
    if (tensor->kind != TENSOR_PLAIN || source->base.table.count == 0)
        return (TensorPlace){.layer = PLACE_FRESH, .index = index, .rows = tensor->rows};
    return place_in_base(source, index);
}

static Status take_mean(ModelSource *source, TensorPlace *place, int64_t columns) {
    Status status = OK;
    int64_t step = max64(STATE_CHUNK / columns, 1);
    float *values = NEW(float, step *columns);
    double *sums = NEW(double, columns);
    for (int64_t row = 0; row < place->rows; row += step) {
        int64_t count = min64(step, place->rows - row) * columns;
        TRY_OR_DONE(read_place(source, place, 0, MASTER_SLOT,
                               &(Region){{0, 0, place->rows, columns}, row * columns, count},
                               values));
        for (int64_t at = 0; at < count; at += columns)
            for (int64_t column = 0; column < columns; column++)
                sums[column] += values[at + column];
    }
    place->mean = NEW(float, columns);
    for (int64_t column = 0; column < columns; column++)
        place->mean[column] = (float)(sums[column] / (double)place->rows);
done:
    free(sums);
    free(values);
    return status;
}

static Status place_tensors(ModelSource *source) {
    source_forget_places(source);
    source->places = NEW(TensorPlace, source->table.count);
    for (int i = 0; i < source->table.count; i++) {
        const Tensor *tensor = &source->table.tensors[i];
        TensorPlace *place = &source->places[i];
        *place = place_of(source, i);
        if (place->index == NO_TENSOR)
            return fail(ERROR_INPUT, "the base model has no %s", tensor->name);
        if (place->rows < tensor->rows)
            TRY(take_mean(source, place, tensor->columns));
    }
    return OK;
}

Status source_open_own_weights(ModelSource *source, int threads) {
    if (source->partial.manifest && !source->resumed)
        TRY(checkpoint_index(&source->partial, threads));
    return place_tensors(source);
}

/* They must make of the base the model that the checkpoint has. */
static Status take_recorded_layers(ModelSource *source) {
    const char *text = NULL;
    ModelConfig cut;
    source->kept.count = 0;
    TRY(json_optional_string(source->base_record, KEPT_LAYERS_KEY, &text));
    if (!text)
        return OK;
    TRY(kept_layers_parse(text, &source->kept));
    TRY(kept_layers_cut(&source->kept, &source->base.config, &cut));
    return source_fits_under(&cut, &source->config)
               ? OK
               : fail(ERROR_INPUT, "they do not make the model that it holds");
}

bool source_cuts_base(const ModelSource *source) {
    return source->base_record ? json_present(source->base_record, KEPT_LAYERS_KEY) != NULL
                               : source->kept.count > 0;
}

Status source_open_weights(ModelSource *source, Readers readers) {
    WholeModel *base = &source->base;
    const Checkpoint *top = top_checkpoint(source);
    if (source->base_record) {
        whole_model_close(base);
        TRY(base_model_open(source->base_record, source->base_folder.text, top->folder.text,
                            readers, base));
        base_model_place(source->base_record, base);
        TRY(error_context(take_recorded_layers(source), "%s: its base's " KEPT_LAYERS_KEY,
                          top->folder.text));
    } else if (!top->manifest) {
        base->seed = source->seed;
        TRY(whole_model_open_weights(base, readers.threads));
        whole_model_log_heads(base);
    }
    return source_open_own_weights(source, readers.threads);
}

/* The values as they are stored, with the mean for rows past those. */
static Status read_stored(ModelSource *source, int thread, int index, const char *slot,
                          const Region *region, float *values) {
    const TensorPlace *place = &source->places[index];
    if (!place->mean)
        return read_place(source, place, thread, slot, region, values);
    Region old = *region;
    old.box.rows = min64(old.box.rows, place->rows - old.box.row);
    old.count = max64(min64(old.count, old.box.rows * old.box.columns - old.first), 0);
    for (int64_t i = old.count; i < region->count; i++)
        values[i] = place->mean[region->box.column + (region->first + i) % region->box.columns];
    return old.count > 0 ? read_place(source, place, thread, slot, &old, values) : OK;
}

/* `count` is whole blocks. */
static void round_to_nf4(float *values, int64_t count) {
    enum { BLOCKS = 256 };
    Nf4Block blocks[BLOCKS];
    for (int64_t done = 0; done < count; done += BLOCKS * NF4_BLOCK) {
        int64_t part = min64(BLOCKS * NF4_BLOCK, count - done);
        nf4_quantize(values + done, part, blocks);
        nf4_dequantize(blocks, part, values + done);
    }
}

static bool is_whole_blocks(const Region *region, int64_t columns) {
    const Box *box = &region->box;
    int64_t edges =
        box->columns == columns ? box->row * columns : box->column | box->columns | columns;
    return (edges | region->first | region->count) % NF4_BLOCK == 0;
}

/* Each stretch is rounded with the rest of the blocks that it touches. */
static Status read_rounded(ModelSource *source, int thread, int index, const Region *region,
                           float *values) {
    const Tensor *tensor = &source->table.tensors[index];
    if (is_whole_blocks(region, tensor->columns)) {
        TRY(read_stored(source, thread, index, MASTER_SLOT, region, values));
        round_to_nf4(values, region->count);
        return OK;
    }
    for (int64_t done = 0; done < region->count;) {
        Stretch stretch = region_stretch(region, tensor->columns, done);
        int64_t lead = stretch.position % NF4_BLOCK, first = stretch.position - lead;
        int64_t whole = round_up(lead + stretch.count, NF4_BLOCK);
        float *blocks = NEW(float, whole);
        Region cover = {tensor_box(tensor), first, min64(whole, tensor_elements(tensor) - first)};
        Status status = read_stored(source, thread, index, MASTER_SLOT, &cover, blocks);
        round_to_nf4(blocks, whole);
        memcpy(values + done, blocks + lead, (size_t)stretch.count * sizeof *values);
        free(blocks);
        TRY(status);
        done += stretch.count;
    }
    return OK;
}

/* An adapter's rows for tokens begin as those that they replace. */
static Status read_token_rows(ModelSource *source, int thread, const Tensor *tensor,
                              const Region *region, float *values) {
    int64_t columns = tensor->columns;
    Box matrix = tensor_box(&source->table.tensors[tensor->adapts]);
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        int64_t token = adapter_row_token(&source->config.lora, stretch.position / columns);
        int64_t column = stretch.position % columns;
        count = min64(stretch.count, columns - column);
        TRY(read_stored(source, thread, tensor->adapts, MASTER_SLOT,
                        &(Region){matrix, token * columns + column, count}, values + done));
    }
    return OK;
}

Status source_read(void *context, int thread, int index, const char *slot, const Region *region,
                   float *values) {
    ModelSource *source = context;
    const Tensor *tensor = &source->table.tensors[index];
    if (tensor->storage == STORAGE_NF4)
        return read_rounded(source, thread, index, region, values);
    if (source->places[index].layer != PLACE_FRESH)
        return read_stored(source, thread, index, slot, region, values);
    if (tensor->kind == TENSOR_TOKEN_ROWS)
        return read_token_rows(source, thread, tensor, region, values);
    tensor_initialise(tensor, source->seed, region, values);
    return OK;
}

Status source_carried(ModelSource *source, SavedCarried *saved, const Carried **carried) {
    const Checkpoint *top = top_checkpoint(source);
    bool in_base = !top->manifest || checkpoint_base(top);
    *carried = in_base && source->base.kind == SOURCE_HUGGING_FACE ? &source->base.import.carried
                                                                   : &saved->carried;
    return saved_carried_open(in_base ? &source->base.checkpoint : top, saved);
}

Status source_record_base(ModelSource *source, Readers readers) {
    if (source->base_record)
        return OK;
    TRY(base_model_record(&source->base, readers, &source->base_record));
    if (source->kept.count)
        json_object_set_new(source->base_record, KEPT_LAYERS_KEY,
                            kept_layers_to_json(&source->kept));
    return OK;
}

void source_describe(const ModelSource *source, bool names_base, json_t *description) {
    manifest_model_describe(&source->config, &source->table, description);
    if (names_base)
        json_object_set_new(description, BASE_KEY, json_deep_copy(source->base_record));
}

static Status add_samples(const Import *import, uint64_t *fingerprint) {
    enum { PLACES = 3, VALUES = 256 };
    for (int i = 0; i < import->table->count * PLACES; i++) {
        const Tensor *tensor = &import->table->tensors[i / PLACES];
        float values[VALUES];
        int64_t size = tensor_elements(tensor), count = min64(size, VALUES);
        Region region = {tensor_box(tensor), (size - count) * (i % PLACES) / (PLACES - 1), count};
        if (!import->tensors[i / PLACES].found)
            continue;
        TRY(import_read(import, i / PLACES, &region, values));
        *fingerprint = XXH3_64bits_withSeed(values, (size_t)count * sizeof *values, *fingerprint);
    }
    return OK;
}

Status source_fingerprint(ModelSource *source, uint64_t *fingerprint) {
    *fingerprint = 0;
    if (source->peft.table.count)
        return add_samples(&source->peft.import, fingerprint);
    if (source->kind == SOURCE_CHECKPOINT) { /* its shards' checksums are quicker still */
        const json_t *manifest = source_checkpoint(source)->manifest;
        char *text = json_dumps(json_object_get(manifest, "files"), 0);
        *fingerprint =
            manifest_compression_mix(manifest, XXH3_64bits(text, text ? strlen(text) : 0));
        free(text);
    } else if (source->kind == SOURCE_HUGGING_FACE) {
        if (!source->base.import.tensors)
            TRY(whole_model_open_weights(&source->base, 1));
        TRY(add_samples(&source->base.import, fingerprint));
    }
    return OK;
}
