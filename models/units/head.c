/* The head: the final norm, the product with the vocabulary, and the loss. */
#include "kernels/span.h"
#include "models/layers/layers.h"

static Norm final_norm(const Decoder *decoder) {
    return (Norm){final_norm_tensor(decoder->config), final_norm_bias_tensor(decoder->config),
                  decoder->final, decoder->final_scale, decoder->final_normed};
}

static Linear vocabulary_product(const Decoder *decoder, int64_t tokens) {
    int tensor = head_tensor(decoder->config);
    int64_t hidden = decoder->config->hidden;
    return (Linear){tensor, NO_TENSOR, tokens, hidden, decoder->layout->placements[tensor].share,
                    hidden};
}

static void *from_token(const Decoder *decoder, void *buffer, int64_t token) {
    return dtype_at(decoder->settings.dtype, buffer, token * decoder->config->hidden);
}

static float *hits_of(const Decoder *decoder) {
    return decoder->losses + decoder->tokens;
}

/* The loss of a chunk's logits, with every tensor rank's statistics at hand. */
static CrossEntropy chunk_loss(Decoder *decoder, int64_t first, int64_t count) {
    const Placement *words = &decoder->layout->placements[head_tensor(decoder->config)];
    Device *device = decoder->device;
    Collective *group = decoder->layout->mesh->groups[GROUP_TENSOR];
    CrossEntropy op = {.dtype = decoder->settings.dtype,
                       .tokens = count,
                       .first_id = words->box.row,
                       .classes = words->box.rows,
                       .stride = words->share,
                       .scale = decoder->batch.loss_scale,
                       .z_loss = decoder->batch.z_loss,
                       .logits = decoder->logits,
                       .targets = decoder->batch.targets + first,
                       .losses = decoder->losses + first,
                       .hits = hits_of(decoder) + first};
    if (group) {
        op.statistics = decoder->statistics + group->rank * count;
        device->backend->logit_statistics(device, &op);
        collective_all_gather(group, DTYPE_F32, count * (int64_t)sizeof(LogitStatistics) / 4,
                              op.statistics, decoder->statistics);
        op.statistics = decoder->statistics;
        op.parts = group->size;
        op.part = group->rank;
    }
    return op;
}

void head_forward_backward(Decoder *decoder, const HeadUnits *units) {
    UnitData own = {units->weights, units->gradients};
    UnitData matrix = {units->matrix_weights, units->matrix_gradients};
    norm_add_forward(decoder, &own, final_norm(decoder));
    for (int64_t first = 0; first < decoder->tokens; first += decoder->chunk) {
        Linear product =
            vocabulary_product(decoder, min64(decoder->chunk, decoder->tokens - first));
        const void *normed = from_token(decoder, decoder->final_normed, first);
        span_begin(decoder->device, COST_FORWARD, "logits and loss");
        linear_forward(decoder, &matrix, product, normed, decoder->logits);
        CrossEntropy loss = chunk_loss(decoder, first, product.tokens);
        decoder->device->backend->cross_entropy(decoder->device, &loss);
        span_end(decoder->device);
        if (first + product.tokens < decoder->tokens)
            linear_backward(decoder, &matrix, product, normed, decoder->logits,
                            from_token(decoder, decoder->exchange, first));
        else
            normed_linear_backward(decoder, &(NormedLinear){.norm_unit = &own,
                                                            .linear_unit = &matrix,
                                                            .norm = final_norm(decoder),
                                                            .linear = product,
                                                            .first = first,
                                                            .d_y = decoder->logits,
                                                            .starts = true,
                                                            .gathers = true});
        matrix.gradients.accumulate = true;
    }
    /* Every tensor rank has every loss, and counts those of its own tokens. */
    decoder->device->backend->loss_sum(
        decoder->device,
        &(LossSum){decoder->own_count, decoder->losses + decoder->own_first,
                   decoder->batch.targets + decoder->own_first, decoder->batch.totals, NULL});
}

void head_score(Decoder *decoder, const HeadUnits *units) {
    Device *device = decoder->device;
    norm_add_forward(decoder, &(UnitData){.weights = units->weights}, final_norm(decoder));
    for (int64_t first = 0; first < decoder->tokens; first += decoder->chunk) {
        int64_t count = min64(decoder->chunk, decoder->tokens - first);
        linear_forward(decoder, &(UnitData){.weights = units->matrix_weights},
                       vocabulary_product(decoder, count),
                       from_token(decoder, decoder->final_normed, first), decoder->logits);
        CrossEntropy loss = chunk_loss(decoder, first, count);
        device->backend->score_targets(device, &loss);
    }
    /* Every tensor rank has every loss, but only the hits in its own part of the vocabulary. */
    const float *losses = decoder->layout->mesh->place.tensor == 0 ? decoder->losses : NULL;
    device->backend->loss_sum(device, &(LossSum){decoder->tokens, losses, decoder->batch.targets,
                                                 decoder->batch.totals, hits_of(decoder)});
}

void head_last_logits(Decoder *decoder, const HeadUnits *units) {
    norm_add_forward(decoder, &(UnitData){.weights = units->weights}, final_norm(decoder));
    linear_forward(
        decoder, &(UnitData){.weights = units->matrix_weights}, vocabulary_product(decoder, 1),
        from_token(decoder, decoder->final_normed, decoder->tokens - 1), decoder->logits);
}
