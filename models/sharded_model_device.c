/* Readies the back end for a model's shapes, at each length that it runs at. */
#include <assert.h>

#include "models/layers/kept_tokens.h"
#include "models/layers/mixers/rope_table.h"
#include "models/sharded_model.h"

static void add_attention(const ShardedModel *model, const Mixer *mixer, int64_t seq_len,
                          WhichShare which, Workload *workload) {
    PassSize size = sharded_model_pass_size(model, seq_len);
    AttentionShape shape;
    if (!mixer_attention_shape(mixer, &size, which, &shape))
        return;
    shape.dropout = model->settings.backward ? shape.dropout : 0;
    shape.has_documents = model->settings.document_mask;
    workload_add_attention(workload, &shape);
}

/* It is the whole model's, so that every stage is checked and prepared alike. */
static Workload own_workload(const ShardedModel *model, RowLengths lengths, WhichShare which) {
    const ModelSettings *settings = &model->settings;
    PassSize size = sharded_model_pass_size(model, lengths.whole);
    const ModelConfig *config = model->config;
    int64_t queries = config->qk_norm == QK_NORM_WIDE ? config->heads * config->head_size : 0;
    int64_t latents = max64(config->latent.query_rank, config->latent.kv_rank);
    Workload workload = {.dtype = settings->dtype,
                         .fp8 = settings->fp8,
                         .has_groups = tensor_table_experts(&model->table) > 0,
                         .has_batched_matmuls = config->lora.rank > 0,
                         .norm_width = max64(config->hidden, max64(queries, latents)),
                         .also_documents = settings->evaluation_mask,
                         .forward_only = !settings->backward};
    for (int layer = 0; layer < model->decoder.layers; layer++) {
        const Block *block = &model->decoder.blocks[layer];
        const Mixer *mixer = &block->mixer;
        workload.has_gelu_matmuls |=
            block_has_mlp(block) && block->feed_forward.kind == FEED_FORWARD_GELU_TANH;
        if (mixer->kind == MIXER_DELTA)
            workload.delta = gated_delta_shape(&mixer->delta, &size, which);
        add_attention(model, mixer, lengths.whole, which, &workload);
        if (lengths.kept && layer_drops_tokens(model->decoder.layers, layer))
            add_attention(model, mixer, lengths.kept, which, &workload);
    }
    return workload;
}

static Workload workload_at(const ShardedModel *model, RowLengths lengths, WhichShare which) {
    Workload workload = own_workload(model, lengths, which);
    if (!model->settings.guest)
        return workload;
    Workload guest =
        own_workload(model->settings.guest, (RowLengths){.whole = lengths.whole}, which);
    int own_shapes = workload.attention_count;
    for (int i = 0; i < guest.attention_count; i++)
        workload_add_attention(&workload, &guest.attention[i]);
    workload.frozen_attention_count = workload.attention_count - own_shapes;
    workload.frozen_delta = guest.delta;
    workload.norm_width = max64(workload.norm_width, guest.norm_width);
    workload.has_groups |= guest.has_groups;
    workload.has_gelu_matmuls |= guest.has_gelu_matmuls;
    workload.has_batched_matmuls |= guest.has_batched_matmuls;
    return workload;
}

/* The full length and then the others; 0 past the last. */
static int64_t length_at(const ModelSettings *settings, int index) {
    return index == 0                   ? settings->seq_len
           : index <= MAX_OTHER_LENGTHS ? settings->other_lengths[index - 1]
                                        : 0;
}

/* Goes through those that the model may be prepared for. */
typedef struct {
    int index;
    RowLengths lengths;
} LengthWalk;

static bool next_lengths(const ShardedModel *model, LengthWalk *walk) {
    const ModelSettings *settings = &model->settings;
    RowLengths *at = &walk->lengths;
    if (settings->dropping.fewest && !settings->examples.documents) {
        at->kept = sharded_model_kept_length(model, at->whole,
                                             max64(at->kept + 1, settings->dropping.fewest));
        if (at->kept < at->whole)
            return true;
    }
    *at = (RowLengths){.whole = length_at(settings, walk->index++)};
    return at->whole > 0;
}

/* All context ranks refuse and reserve alike, and fewer heads can need a larger workspace. */
static WhichShare last_share(const ShardedModel *model) {
    return model->parallel.mesh->size[AXIS_CONTEXT] > 1 ? SHARE_SMALLEST : SHARE_LARGEST;
}

Status sharded_model_check(const ShardedModel *model, const Backend *backend,
                           const DeviceSettings *device) {
    for (LengthWalk walk = {0}; next_lengths(model, &walk);)
        for (WhichShare which = SHARE_LARGEST; which <= last_share(model); which++) {
            Workload workload = workload_at(model, walk.lengths, which);
            TRY(device_check_settings(backend, device, &workload));
        }
    return OK;
}

int64_t sharded_model_workspace_bytes(const ShardedModel *model, const Backend *backend,
                                      const DeviceSettings *device) {
    int64_t bytes = 0;
    for (LengthWalk walk = {0}; next_lengths(model, &walk);)
        for (WhichShare which = SHARE_LARGEST; which <= last_share(model); which++) {
            Workload workload = workload_at(model, walk.lengths, which);
            bytes = max64(bytes, backend->workspace_bytes(device, &workload));
        }
    return bytes;
}

/* What is ready for shorter rows too serves an evaluation, which drops no tokens. */
Status sharded_model_set_lengths(ShardedModel *model, RowLengths lengths) {
    assert(lengths.whole <= model->settings.seq_len);
    if (model->settings.examples.documents)
        lengths = (RowLengths){.whole = model->settings.seq_len};
    if (lengths.whole == model->prepared.whole &&
        (!lengths.kept || lengths.kept == model->prepared.kept))
        return OK;
    model->prepared = lengths;
    Workload workload = workload_at(model, lengths, SHARE_OWN);
    return model->device->backend->prepare(model->device, &workload, model->workspace);
}

typedef void (*RopeFill)(const RopeConfig *, int64_t, int64_t, int64_t, float *);

static Status fill_rope_table(const ShardedModel *model, RopeFill fill, const RopeConfig *rope,
                              int64_t size, float *table) {
    Device *device = model->device;
    const Scratch *scratch = &model->scratch;
    float *staging = (float *)model->groups[0].state.settings.staging;
    int64_t row_bytes = size * (int64_t)sizeof(float);
    for (int64_t first = 0, count; table && size > 0 && first < scratch->positions;
         first += count) {
        count = min64(STATE_CHUNK / row_bytes, scratch->positions - first);
        fill(rope, size, first, count, staging);
        device->backend->copy(
            device, STREAM_COMPUTE,
            &(Copy){COPY_TO_DEVICE, table + first * size, staging, count * row_bytes});
        TRY(device_wait_stream(device, STREAM_COMPUTE));
    }
    return OK;
}

static Status fill_rope_tables(const ShardedModel *model) {
    const ModelConfig *config = model->config;
    const Scratch *scratch = &model->scratch;
    TRY(fill_rope_table(model, rope_table_fill, &config->rope, config->rotary_size, scratch->rope));
    TRY(fill_rope_table(model, rope_table_fill, &config->sliding_rope, config->sliding_rotary_size,
                        scratch->sliding_rope));
    return fill_rope_table(model, rope_table_fill_long, &config->rope, config->rotary_size,
                           scratch->long_rope);
}

Status sharded_model_prepare(ShardedModel *model) {
    TRY(model_check_length(model->config, model->scratch.positions));
    TRY(device_check(model->device));
    TRY(sharded_model_set_lengths(model, (RowLengths){.whole = model->settings.seq_len}));
    TRY(fill_rope_tables(model));
    return model->settings.guest ? fill_rope_tables(model->settings.guest) : OK;
}
