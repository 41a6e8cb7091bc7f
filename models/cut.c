#include "models/cut.h"

#include "models/layers/mixers/kv_origin.h"

enum { PART_ALIGNMENT = 256 };

/* Where the parts of a message start, after the stream, and their sizes. */
typedef struct {
    int64_t inputs, input_columns;
    int64_t loans[KV_LOANS], loan_bytes[KV_LOANS];
    int64_t bytes;
} Parts;

static int64_t append(Parts *parts, int64_t bytes) {
    int64_t start = bytes ? round_up(parts->bytes, PART_ALIGNMENT) : parts->bytes;
    parts->bytes = start + bytes;
    return start;
}

static int layer_after(int unit) {
    return unit - block_unit(0);
}

/* They have room for the longest share of the tokens, so all ranks of a stage reserve alike. */
static Parts parts_of(const ShardedModel *model, int unit, bool backward, int64_t seq_len) {
    const Decoder *decoder = &model->decoder;
    const Mesh *mesh = model->parallel.mesh;
    PassSize size = sharded_model_pass_size(model, seq_len);
    int64_t column = divide_up(size.tokens, mesh->size[AXIS_TENSOR]) * dtype_size(size.dtype);
    Parts parts = {.bytes = column * model->config->hidden};
    if (!backward || model->lowest_trained == EMBEDDING_UNIT)
        parts.input_columns =
            (decoder->layers - layer_after(unit)) * decoder->embedding.layer_inputs.size;
    parts.inputs = append(&parts, column * parts.input_columns);
    for (int loan = 0; loan < KV_LOANS; loan++) {
        KvLoan lent = decoder_loan(decoder, loan);
        if (lent.lender < layer_after(unit) && layer_after(unit) <= lent.last_borrower)
            parts.loan_bytes[loan] = kv_loan_bytes(lent.spec, size.dtype, size.tokens);
        parts.loans[loan] = append(&parts, parts.loan_bytes[loan]);
    }
    return parts;
}

int64_t cut_bytes(const ShardedModel *model, int unit, bool backward, int64_t seq_len) {
    if (backward && (unit <= model->lowest_trained || !model->settings.backward))
        return 0;
    return parts_of(model, unit, backward, seq_len).bytes;
}

typedef struct {
    bool backward, packs;
} Way;

/* Only the inputs of the layers after the cut cross it: the last columns of each token's. */
static void move_layer_inputs(const ShardedModel *model, const Pass *pass, int64_t columns,
                              void *packed, Way way) {
    const LayerInputs *inputs = &model->decoder.embedding.layer_inputs;
    int64_t width = inputs->layers * inputs->size;
    void *all = way.backward ? pass->scratch->d_layer_inputs : pass->layer_inputs;
    void *apart = dtype_at(pass->dtype, all, width - columns);
    pass_scale(pass, (Scale){.tokens = pass->own_count,
                             .width = columns,
                             .in_stride = way.packs ? width : columns,
                             .out_stride = way.packs ? columns : width,
                             .in = way.packs ? apart : packed,
                             .out = way.packs ? packed : apart});
}

static void move_side_inputs(const ShardedModel *model, int unit, const Pass *pass, char *message,
                             Way way) {
    Parts parts = parts_of(model, unit, way.backward, pass->batch.seq_len);
    if (parts.input_columns)
        move_layer_inputs(model, pass, parts.input_columns, message + parts.inputs, way);
    for (int loan = 0; loan < KV_LOANS; loan++) {
        void *apart = (way.backward ? pass->scratch->d_loans : pass->loans)[loan];
        void *packed = message + parts.loans[loan];
        if (parts.loan_bytes[loan])
            pass->device->backend->copy(pass->device, STREAM_COMPUTE,
                                        &(Copy){COPY_ON_DEVICE, way.packs ? packed : apart,
                                                way.packs ? apart : packed,
                                                parts.loan_bytes[loan]});
    }
}

void cut_pack_forward(const ShardedModel *model, int unit, const Pass *pass, Hidden hidden,
                      void *message) {
    hidden_add(pass, hidden, message);
    move_side_inputs(model, unit, pass, message, (Way){.packs = true});
}

/* A block's first norm takes its input at once. The head runs only in the backward turn. */
Hidden cut_unpack_forward(const ShardedModel *model, int unit, const Pass *pass, void *message) {
    move_side_inputs(model, unit, pass, message, (Way){.packs = false});
    Hidden hidden = {.residual = message};
    return unit == head_unit(&model->table) ? hidden_add(pass, hidden, pass->output) : hidden;
}

void cut_pack_backward(const ShardedModel *model, int unit, const Pass *pass, const void *d_hidden,
                       void *message) {
    pass_copy_own_rows(pass, message, pass_own_rows(pass, d_hidden));
    move_side_inputs(model, unit, pass, message, (Way){.backward = true, .packs = true});
}

bool cut_gathers(const ShardedModel *model, int unit) {
    int before = layer_after(unit) - 1;
    return before < 0 ? !model_is_encoder(model->config)
                      : block_reads_all_rows(&model->decoder.blocks[before]);
}

void *cut_unpack_backward(const ShardedModel *model, int unit, const Pass *pass, void *message) {
    move_side_inputs(model, unit, pass, message, (Way){.backward = true});
    if (pass_mesh(pass)->size[AXIS_TENSOR] == 1)
        return message;
    void *d_hidden = pass->scratch->d_hidden;
    pass_copy_own_rows(pass, pass_own_rows(pass, d_hidden), message);
    if (cut_gathers(model, unit))
        pass_exchange(pass, EXCHANGE_GATHER, d_hidden, false);
    return d_hidden;
}
