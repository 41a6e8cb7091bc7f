#include "engine/train/kept_fields.h"

#include <stdlib.h>

#include "base/memory.h"

/* One micro-batch's. */
typedef struct {
    const ShardedModel *model;
    const Mesh *mesh;
    const MicroBatch *batch;
    Dropping dropping;
    int64_t length, slots; /* of a shorter row, and of all */
    ContextRun own;
    bool *is_kept; /* by token, in the layer that was drawn last */
    FieldPlace place;
    int64_t used;
} Maker;

static bool has_examples(const MicroBatch *batch) {
    return batch->examples.documents > 0;
}

static int64_t sequence_count(const MicroBatch *batch) {
    return has_examples(batch) ? batch->examples.room * batch->examples.documents : batch->rows;
}

static ContextRun sequence_span(const MicroBatch *batch, int64_t sequence) {
    const int32_t *bounds = batch->examples.bounds;
    return has_examples(batch)
               ? (ContextRun){bounds[sequence], bounds[sequence + 1] - bounds[sequence]}
               : (ContextRun){sequence * batch->seq_len, batch->seq_len};
}

static bool holds_layer(const ShardedModel *model, int layer) {
    return sharded_model_holds(model, block_unit(layer));
}

int64_t kept_fields_capacity(const ShardedModel *model, const BatchFormat *format) {
    const ModelSettings *settings = &model->settings;
    if (!settings->dropping.fewest)
        return 0;
    const Mesh *mesh = model->parallel.mesh;
    int64_t tokens = settings->rows * settings->seq_len, elements = 0;
    int64_t by_slot = 1 + 2 * settings->document_mask + (format->documents > 0);
    int64_t room = kept_room(mesh, tokens, tokens, model->scratch.dropping.granule);
    int64_t each = by_slot * round_up(tokens, FIELD_ALIGNMENT) +
                   (2 + model_is_encoder(model->config)) * round_up(room, FIELD_ALIGNMENT) +
                   round_up(format->samples * max64(format->documents, 1) + 1, FIELD_ALIGNMENT);
    for (int layer = 1; layer < model->decoder.layers; layer++)
        elements += holds_layer(model, layer) ? each : 0;
    return elements;
}

int64_t kept_fields_length(const ShardedModel *model, const BatchFormat *format,
                           const MicroBatch *batch, int64_t kept) {
    if (!kept)
        return 0;
    if (!has_examples(batch))
        return kept < batch->seq_len ? sharded_model_kept_length(model, batch->seq_len, kept) : 0;
    int64_t tokens = 0;
    for (int64_t i = 0; i < sequence_count(batch); i++)
        tokens += min64(sequence_span(batch, i).count, kept);
    return tokens < batch->examples.tokens ? batch_padded(format, tokens) : 0;
}

/* Selection sampling: each token in turn is kept with the chance of those still wanted among those
 * still left, which makes all subsets equally likely. */
static void draw_sequence(uint64_t key, int64_t wanted, int64_t length, bool *is_kept) {
    for (int64_t i = 0; i < length; i++) {
        uint64_t draw = (random_bits(key, (uint64_t)i) >> 32) * (uint64_t)(length - i) >> 32;
        is_kept[i] = (int64_t)draw < wanted;
        wanted -= is_kept[i];
    }
}

static void draw_layer(const Maker *maker, int layer) {
    const MicroBatch *batch = maker->batch;
    const Dropping *dropping = &maker->dropping;
    bool drops = layer_drops_tokens(maker->model->decoder.layers, layer);
    uint64_t key = random_key(dropping->key, (uint64_t)layer);
    memset(maker->is_kept, !drops, (size_t)(batch->rows * batch->seq_len));
    for (int64_t i = 0; drops && i < sequence_count(batch); i++) {
        ContextRun span = sequence_span(batch, i);
        if (span.count == 0)
            continue;
        int64_t number = has_examples(batch)
                             ? batch->examples.sequences[span.first]
                             : dropping->first_sequence + i * dropping->sequence_step;
        draw_sequence(random_key(key, (uint64_t)number), dropping->kept, span.count,
                      maker->is_kept + span.first);
    }
}

/* Gives it on the host, and `on_device` where it will be. */
static int32_t *take_array(Maker *maker, int64_t count, const int32_t **on_device) {
    int64_t first = maker->used;
    maker->used += round_up(count, FIELD_ALIGNMENT);
    *on_device = maker->place.device + first;
    return maker->place.host + first;
}

/* Padding is LEFT_OUT for now. */
static int32_t *list_places(Maker *maker, KeptTokens *kept) {
    const MicroBatch *batch = maker->batch;
    int32_t *places = take_array(maker, maker->slots, &kept->places);
    for (int64_t row = 0; row < batch->rows; row++) {
        int64_t slot = row * maker->length;
        for (int64_t token = row * batch->seq_len; token < (row + 1) * batch->seq_len; token++)
            if (maker->is_kept[token])
                places[slot++] = (int32_t)token;
        while (slot < (row + 1) * maker->length)
            places[slot++] = LEFT_OUT;
    }
    return places;
}

static void make_table(Maker *maker, KeptTokens *kept) {
    const MicroBatch *batch = maker->batch;
    int32_t *table = take_array(maker, sequence_count(batch) + 1, &kept->table);
    table[0] = 0;
    for (int64_t i = 0; i < sequence_count(batch); i++) {
        ContextRun span = sequence_span(batch, i);
        int32_t count = 0;
        for (int64_t t = 0; t < (has_examples(batch) ? span.count : batch->lengths[i]); t++)
            count += maker->is_kept[span.first + t];
        if (has_examples(batch))
            table[i + 1] = table[i] + count;
        else
            table[i] = count;
    }
}

/* Where the document ends that begins at a slot of a row. Padding has documents of its own, none
 * longer than a sequence. */
static int64_t document_end_from(const Maker *maker, const int32_t *places, int64_t start) {
    const int32_t *starts = maker->batch->documents.starts;
    if (places[start] == LEFT_OUT)
        return min64(start + maker->model->scratch.positions, maker->length);
    int64_t end = start + 1;
    while (end < maker->length && places[end] != LEFT_OUT &&
           starts[places[end]] == starts[places[start]])
        end++;
    return end;
}

static void make_documents(Maker *maker, const int32_t *places, KeptTokens *kept) {
    int32_t *starts = take_array(maker, maker->slots, &kept->documents.starts);
    int32_t *ends = take_array(maker, maker->slots, &kept->documents.ends);
    for (int64_t row = 0; row < maker->slots; row += maker->length)
        for (int64_t start = 0, end; start < maker->length; start = end) {
            end = document_end_from(maker, places + row, start);
            for (int64_t slot = row + start; slot < row + end; slot++) {
                starts[slot] = (int32_t)start;
                ends[slot] = (int32_t)end;
            }
        }
}

static void make_sequences(Maker *maker, const int32_t *places, KeptTokens *kept) {
    int32_t *sequences = take_array(maker, maker->slots, &kept->sequences);
    for (int64_t slot = 0; slot < maker->slots; slot++)
        sequences[slot] =
            places[slot] == LEFT_OUT ? 0 : maker->batch->examples.sequences[places[slot]];
}

/* Padding goes with its row's last token. */
static void place_padding(const Maker *maker, int32_t *places) {
    for (int64_t slot = 0; slot < maker->slots; slot++)
        if (places[slot] == LEFT_OUT)
            places[slot] = (int32_t)((slot / maker->length + 1) * maker->batch->seq_len - 1);
}

static void find_cuts(const Maker *maker, const int32_t *places, int64_t *cuts) {
    int64_t tokens = maker->batch->rows * maker->batch->seq_len, slot = 0;
    for (int member = 0; member < kept_ranks(maker->mesh); member++) {
        int64_t first = kept_own_run(maker->mesh, member, tokens).first;
        while (slot < maker->slots && places[slot] < first)
            slot++;
        cuts[member] = slot;
    }
    cuts[kept_ranks(maker->mesh)] = maker->slots;
}

/* Of a row's slots that have its last token, only the first can be no padding. */
static void make_moves(Maker *maker, const int32_t *places, KeptTokens *kept) {
    const int64_t *cuts = kept->cuts + maker->mesh->rank % kept_ranks(maker->mesh);
    int64_t room = kept_room(maker->mesh, maker->batch->rows * maker->batch->seq_len, maker->slots,
                             maker->model->scratch.dropping.granule);
    int32_t *taken = take_array(maker, room, &kept->taken);
    int32_t *returned = take_array(maker, maker->own.count, &kept->returned);
    for (int64_t i = 0; i < room; i++)
        taken[i] = LEFT_OUT;
    for (int64_t i = 0; i < maker->own.count; i++)
        returned[i] = LEFT_OUT;
    for (int64_t slot = cuts[0]; slot < cuts[1]; slot++) {
        int64_t own = places[slot] - maker->own.first;
        if (maker->is_kept[places[slot]] && returned[own] == LEFT_OUT) {
            taken[slot - cuts[0]] = (int32_t)own;
            returned[own] = (int32_t)(slot - cuts[0]);
        }
    }
}

static void make_layer(Maker *maker, KeptTokens *kept) {
    kept->seq_len = maker->length;
    int32_t *places = list_places(maker, kept);
    make_table(maker, kept);
    if (maker->model->settings.document_mask)
        make_documents(maker, places, kept);
    if (has_examples(maker->batch))
        make_sequences(maker, places, kept);
    place_padding(maker, places);
    find_cuts(maker, places, kept->cuts);
    make_moves(maker, places, kept);
}

static void mark_from_below(Maker *maker, KeptTokens *kept) {
    int32_t *rows = take_array(maker, maker->own.count, &kept->from_below);
    for (int64_t i = 0; i < maker->own.count; i++)
        rows[i] = maker->is_kept[maker->own.first + i] ? (int32_t)i : LEFT_OUT;
}

int64_t kept_fields_make(const ShardedModel *model, const MicroBatch *batch, Dropping dropping,
                         int64_t length, FieldPlace place, KeptTokens *by_layer) {
    int64_t tokens = batch->rows * batch->seq_len;
    Maker maker = {.model = model,
                   .mesh = model->parallel.mesh,
                   .batch = batch,
                   .dropping = dropping,
                   .length = length,
                   .slots = batch->rows * length,
                   .own = pass_own_run(model->parallel.mesh, tokens),
                   .is_kept = NEW(bool, tokens),
                   .place = place};
    for (int layer = 1; layer < model->decoder.layers; layer++) {
        if (!holds_layer(model, layer))
            continue;
        if (model_is_encoder(model->config)) {
            if (layer == 1 || !holds_layer(model, layer - 1))
                draw_layer(&maker, layer - 1);
            mark_from_below(&maker, &by_layer[layer]);
        }
        draw_layer(&maker, layer);
        if (layer_drops_tokens(model->decoder.layers, layer))
            make_layer(&maker, &by_layer[layer]);
    }
    free(maker.is_kept);
    return maker.used;
}
