#include "models/units/head.h"

#include "kernels/span.h"
#include "models/config/family.h"

Head head_declare(const Declaration *at, const Embedding *embedding) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    Tensor vector = norm_weight(config, config->hidden);
    Norm norm = {.weight = declare_tensor(at, names->prefix, names->final_norm, vector),
                 .bias = NO_TENSOR,
                 .epsilon = (float)config->norm_epsilon};
    if (config->norm == MODEL_NORM_LAYER)
        norm.bias = declare_tensor(at, names->prefix, names->final_norm, bias_of(vector));
    int weight = config->tied ? embedding->words
                              : declare_tensor(at, "", names->head, vocabulary_matrix(config));
    Linear logits = linear_of(at, &weight, NULL, 1);
    logits.token_rows = config->tied ? embedding->token_rows
                                     : token_rows_declare(at, weight, config->lora.head_rows);
    return (Head){.norm = norm,
                  .logits = logits,
                  .tied = config->tied,
                  .factor = config->logit_divisor > 0 ? (float)(1 / config->logit_divisor) : 1,
                  .soft_cap = (float)config->logit_cap,
                  .words = declared_part(at, weight).box};
}

void head_lay_out(Head *head, DType dtype, int64_t tokens, int tensor_ranks, int64_t logit_bytes,
                  Arena *arena) {
    int64_t row_bytes = head->logits.out * dtype_size(dtype), own = divide_up(tokens, tensor_ranks);
    int64_t most = max64(logit_bytes / row_bytes / 8 * 8, 8);
    int64_t even = round_up(divide_up(tokens, divide_up(tokens, most)), 8);
    head->chunk = logit_bytes == 0 ? 1 : min64(even, tokens);
    head->chunk_logits = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, head->chunk * row_bytes);
    head->scores =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, 2 * tokens * (int64_t)sizeof(float));
    if (tensor_ranks > 1)
        head->statistics =
            arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                       tensor_ranks * head->chunk * (int64_t)sizeof(LogitStatistics));
    head->normed =
        activations_take(arena, tensor_ranks * own * head->logits.in * dtype_size(dtype));
    head->scale = activations_take(arena, norm_scale_bytes(&head->norm, own));
}

static const Params *matrix_of(const Head *head, const HeadParams *params) {
    return head->tied ? &params->embedding : &params->own;
}

/* All that comes before the first chunk. A tied matrix has had its token rows from the embedding.
 */
static NormBuffers begin(const Head *head, const HeadParams *params, const Pass *pass,
                         Hidden hidden) {
    if (!head->tied)
        token_rows_apply(&head->logits.token_rows, head->logits.parts[0].weight, &params->own,
                         pass);
    NormBuffers kept = {pass->output, head->scale, head->normed};
    norm_forward(&head->norm, &params->own, pass, hidden, kept);
    return kept;
}

/* Of `count` tokens from `first` on. The soft cap is a pass of its own, so that each tanh is taken
 * once, and not in each of the loss's sweeps. */
static void make_logits(const Head *head, const Params *matrix, const Pass *pass, int64_t first,
                        int64_t count) {
    linear_forward(&head->logits, matrix, pass, count, pass_rows(pass, head->normed, first),
                   head->chunk_logits);
    if (head->factor != 1 || head->soft_cap > 0)
        pass_scale(pass, (Scale){.tokens = count,
                                 .width = head->logits.out,
                                 .factor = head->factor,
                                 .soft_cap = head->soft_cap,
                                 .in = head->chunk_logits,
                                 .out = head->chunk_logits});
}

/* Makes a chunk's logits, and gives their loss operation with every tensor rank's statistics. */
static CrossEntropy chunk_forward(const Head *head, const Params *matrix, const Pass *pass,
                                  const Targets *targets, int64_t first) {
    int64_t count = min64(head->chunk, pass->tokens - first);
    Collective *group = pass_mesh(pass)->groups[GROUP_TENSOR];
    make_logits(head, matrix, pass, first, count);
    CrossEntropy op = {.dtype = pass->dtype,
                       .tokens = count,
                       .first_id = head->words.row,
                       .classes = head->words.rows,
                       .stride = head->logits.out,
                       .scale = targets->scale * head->factor,
                       .soft_cap = head->soft_cap,
                       .z_loss = targets->z_loss,
                       .logits = head->chunk_logits,
                       .targets = targets->ids + first,
                       .weights = targets->weights ? targets->weights + first : NULL,
                       .losses = head->scores + first,
                       .hits = head->scores + pass->tokens + first};
    if (group) {
        op.statistics = head->statistics + group->rank * count;
        pass->device->backend->logit_statistics(pass->device, &op);
        collective_all_gather(group, DTYPE_F32, count * (int64_t)sizeof(LogitStatistics) / 4,
                              op.statistics, head->statistics);
        op.statistics = head->statistics;
        op.parts = group->size;
        op.part = group->rank;
    }
    return op;
}

TokenScores head_forward(const Head *head, const HeadParams *params, const Pass *pass,
                         Hidden hidden, const Targets *targets) {
    begin(head, params, pass, hidden);
    for (int64_t first = 0; first < pass->tokens; first += head->chunk) {
        CrossEntropy loss = chunk_forward(head, matrix_of(head, params), pass, targets, first);
        pass->device->backend->score_targets(pass->device, &loss);
    }
    return (TokenScores){.nll = head->scores, .hits = head->scores + pass->tokens};
}

void *head_forward_backward(const Head *head, const HeadParams *params, const Pass *pass,
                            Hidden hidden, const Targets *targets, TokenScores *scores) {
    NormBuffers kept = begin(head, params, pass, hidden);
    Params matrix = *matrix_of(head, params);
    void *d_logits = head->chunk_logits, *d_hidden = pass->scratch->d_hidden;
    for (int64_t first = 0; first < pass->tokens; first += head->chunk) {
        span_begin(pass->device, COST_FORWARD, "logits and loss");
        CrossEntropy loss = chunk_forward(head, &matrix, pass, targets, first);
        pass->device->backend->cross_entropy(pass->device, &loss);
        span_end(pass->device);
        if (first + loss.tokens < pass->tokens)
            linear_backward(&head->logits, &matrix, pass, loss.tokens,
                            pass_rows(pass, kept.normed, first), d_logits,
                            pass_rows(pass, pass->scratch->exchange, first));
        else
            normed_linear_backward(&(NormedLinear){.norm = &head->norm,
                                                   .linear = &head->logits,
                                                   .norm_params = &params->own,
                                                   .linear_params = &matrix,
                                                   .kept = kept,
                                                   .first = first,
                                                   .starts = true,
                                                   .gathers = !head->after_cut},
                                   pass, d_logits, d_hidden);
        params_accumulate(&matrix);
    }
    *scores = (TokenScores){.nll = head->scores};
    return d_hidden;
}

const void *head_last_logits(const Head *head, const HeadParams *params, const Pass *pass,
                             Hidden hidden) {
    begin(head, params, pass, hidden);
    make_logits(head, matrix_of(head, params), pass, pass->tokens - 1, 1);
    return head->chunk_logits;
}
