#include "models/units/head.h"

#include <assert.h>

#include "kernels/span.h"
#include "models/config/family.h"
#include "models/layers/block_scope.h"

/* A chunk has a multiple of ROW_GRANULE rows. The last one of picked tokens has one of
 * CHUNK_SIZES sizes. */
enum { ROW_GRANULE = 8, CHUNK_SIZES = 8 };
/* With this many, a chunk's matmuls do over 100 FLOPs for each byte of the matrix and its gradient
 * that they move. */
enum { TRAINING_ROWS = 256 };

/* An encoder's is the one that ends its last layer: see Block. */
static Norm declare_final_norm(const Declaration *at) {
    const FamilyNames *names = at->config->family->names;
    BlockScope last = block_scope(at, (int)at->config->layers - 1);
    return model_is_encoder(at->config)
               ? norm_declare(at, last.prefix, names->block[BLOCK_ATTENTION_NORM], HEAD_NONE)
               : norm_declare(at, names->prefix, names->final_norm, HEAD_NONE);
}

static int declare_bias(const Declaration *at) {
    const char *module = at->config->family->names->encoder.head_bias;
    Tensor bias = bias_of(vocabulary_matrix(at->config));
    bias.head = HEAD_MASKED_LM;
    return module ? declare_tensor(at, "", module, bias) : NO_TENSOR;
}

Head head_declare(const Declaration *at, const Embedding *embedding) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    Norm norm = declare_final_norm(at);
    int weight = config->tied ? embedding->words
                              : declare_tensor(at, "", names->head, vocabulary_matrix(config));
    Linear logits = linear_of(at, &weight, NULL, 1);
    logits.token_rows = config->tied ? embedding->token_rows
                                     : token_rows_declare(at, weight, config->lora.head_rows);
    Head head = {.norm = norm,
                 .logits = logits,
                 .tied = config->tied,
                 .factor = config->logit_divisor > 0 ? (float)(1 / config->logit_divisor) : 1,
                 .soft_cap = (float)config->logit_cap,
                 .words = declared_part(at, weight).box};
    head.transform = transform_declare(at);
    head.bias = declare_bias(at);
    head.next_sentence = next_sentence_declare(at);
    return head;
}

bool head_trains(const Head *head, const Params *params) {
    const int tensors[] = {
        head->norm.weight, head->norm.bias, head->logits.parts[0].weight, head->bias,
        head->logits.token_rows.lora ? head->logits.token_rows.tensor : NO_TENSOR};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        if (tensors[i] != NO_TENSOR && params_trains(params, tensors[i]))
            return true;
    return transform_exists(&head->transform);
}

int64_t head_training_logit_bytes(const Head *head, DType dtype) {
    return head->logits.out * min64(TRAINING_ROWS * dtype_size(dtype), head->logits.in);
}

void head_lay_out(Head *head, DType dtype, int64_t tokens, int tensor_ranks, int64_t logit_bytes,
                  Arena *arena) {
    int64_t row_bytes = head->logits.out * dtype_size(dtype), own = divide_up(tokens, tensor_ranks);
    int64_t most = max64(logit_bytes / row_bytes / ROW_GRANULE, 1) * ROW_GRANULE;
    int64_t even = round_up(divide_up(tokens, divide_up(tokens, most)), ROW_GRANULE);
    head->chunk = logit_bytes == 0 ? 1 : min64(even, tokens);
    head->chunk_logits = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, head->chunk * row_bytes);
    int64_t column = tokens * (int64_t)sizeof(float);
    head->scores = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, 2 * column);
    head->picked_scores = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, 2 * column);
    head->picked_weights = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, column);
    head->picked_ids = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, column);
    head->fence = arena_event(arena, false);
    if (tensor_ranks > 1)
        head->statistics =
            arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                       tensor_ranks * head->chunk * (int64_t)sizeof(LogitStatistics));
    head->normed =
        activations_take(arena, tensor_ranks * own * head->logits.in * dtype_size(dtype));
    head->scale = activations_take(arena, norm_scale_bytes(&head->norm, own));
    transform_lay_out(&head->transform, dtype, head->chunk, arena);
}

void head_lay_out_teacher(Head *head, int tensor_ranks, Arena *arena) {
    if (tensor_ranks > 1)
        head->taught = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                                  tensor_ranks * head->chunk * (int64_t)sizeof(DistillStatistics));
}

static const Params *matrix_of(const Head *head, const HeadParams *params) {
    return head->tied ? &params->embedding : &params->own;
}

/* The rows that the chunks cover, and what there is for each. */
typedef struct {
    TokenPick pick;
    int64_t count;
    void *x; /* [count, hidden] */
    Targets targets;
    float *nll, *hits;
} Rows;

static TokenPick rounded_pick(const Head *head, const Pass *pass, TokenPick pick) {
    int64_t step = round_up(divide_up(head->chunk, CHUNK_SIZES), ROW_GRANULE);
    int64_t count = max64(token_pick_count(&pick, pass), 1), last = count % head->chunk;
    pick.count = count - last + min64(round_up(last, step), head->chunk);
    return pick.count < pass->tokens ? pick : (TokenPick){0};
}

/* An event ends a CUDA graph. Without these, the graphs of the blocks next to the head would be
 * made again for each count of rows. */
static void fence(const Head *head, const Pass *pass) {
    pass->device->backend->record(pass->device, STREAM_COMPUTE, head->fence);
}

/* Into `normed`. A tied matrix has had its token rows from the embedding. */
static NormBuffers begin(const Head *head, const HeadParams *params, const Pass *pass,
                         Hidden hidden, void *normed) {
    if (!head->tied)
        token_rows_apply(&head->logits.token_rows, head->logits.parts[0].weight, &params->own,
                         pass);
    NormBuffers kept = {pass->output, head->scale, normed};
    norm_forward(&head->norm, &params->own, pass, hidden, kept);
    return kept;
}

/* Picked tokens go from `normed` to `room`. */
static Rows take_rows(const Head *head, const Pass *pass, const Targets *targets, TokenPick pick,
                      void *normed, void *room) {
    float *scores = pick.tokens ? head->picked_scores : head->scores;
    Rows rows = {.pick = pick,
                 .count = token_pick_count(&pick, pass),
                 .x = pick.tokens ? room : normed,
                 .targets = *targets,
                 .nll = scores,
                 .hits = scores + pass->tokens};
    if (!pick.tokens)
        return rows;
    fence(head, pass);
    token_pick_gather(&pick, pass, normed, room);
    token_pick_gather_values(&pick, pass, targets->ids, head->picked_ids);
    rows.targets.ids = head->picked_ids;
    if (targets->weights) {
        token_pick_gather_values(&pick, pass, targets->weights, head->picked_weights);
        rows.targets.weights = head->picked_weights;
    }
    return rows;
}

static TokenScores scores_by_token(const Head *head, const Pass *pass, const Rows *rows,
                                   bool with_hits) {
    float *hits = with_hits ? head->scores + pass->tokens : NULL;
    if (rows->pick.tokens) {
        token_pick_scatter_values(&rows->pick, pass, rows->nll, head->scores);
        if (hits)
            token_pick_scatter_values(&rows->pick, pass, rows->hits, hits);
        fence(head, pass);
    }
    return (TokenScores){.nll = head->scores, .hits = hits};
}

/* The soft cap is a pass of its own, so that each tanh is taken once, and not in each of the loss's
 * sweeps. */
static void make_logits(const Head *head, const HeadParams *params, const Pass *pass, const void *x,
                        int64_t count) {
    if (transform_exists(&head->transform)) {
        transform_forward(&head->transform, &params->own, pass, count, x);
        x = head->transform.out;
    }
    linear_forward(&head->logits, matrix_of(head, params), pass, count, x, head->chunk_logits);
    if (head->bias != NO_TENSOR)
        pass->device->backend->add_rows(pass->device,
                                        &(AddRows){.dtype = pass->dtype,
                                                   .tokens = count,
                                                   .width = head->logits.out,
                                                   .period = 1,
                                                   .in = head->chunk_logits,
                                                   .rows = params_weight(&params->own, head->bias),
                                                   .out = head->chunk_logits});
    if (head->factor != 1 || head->soft_cap > 0)
        pass_scale(pass, (Scale){.tokens = count,
                                 .width = head->logits.out,
                                 .factor = head->factor,
                                 .soft_cap = head->soft_cap,
                                 .in = head->chunk_logits,
                                 .out = head->chunk_logits});
}

/* Makes a chunk's logits, and gives their loss operation. */
static CrossEntropy chunk_logits(const Head *head, const HeadParams *params, const Pass *pass,
                                 const Rows *rows, int64_t first) {
    const Targets *targets = &rows->targets;
    int64_t count = min64(head->chunk, rows->count - first);
    make_logits(head, params, pass, pass_rows(pass, rows->x, first), count);
    CrossEntropy op = {.dtype = pass->dtype,
                       .tokens = count,
                       .first_id = head->words.row,
                       .classes = head->words.rows,
                       .stride = head->logits.out,
                       .scale = targets->scale * head->factor,
                       .soft_cap = head->soft_cap,
                       .z_loss = targets->z_loss,
                       .loss_scale = pass->batch.loss_scale,
                       .logits = head->chunk_logits,
                       .targets = targets->ids + first,
                       .weights = targets->weights ? targets->weights + first : NULL,
                       .losses = rows->nll + first,
                       .hits = rows->hits + first};
    return op;
}

/* The same with every tensor rank's statistics. */
static CrossEntropy chunk_forward(const Head *head, const HeadParams *params, const Pass *pass,
                                  const Rows *rows, int64_t first) {
    CrossEntropy op = chunk_logits(head, params, pass, rows, first);
    Collective *group = pass_mesh(pass)->groups[GROUP_TENSOR];
    int64_t count = op.tokens;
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
    begin(head, params, pass, hidden, head->normed);
    SentenceScores sentences = {0};
    if (next_sentence_exists(&head->next_sentence))
        sentences = next_sentence_forward(&head->next_sentence, &params->own, pass,
                                          pass_own_rows(pass, head->normed), &targets->sentences);
    Rows rows = take_rows(head, pass, targets, rounded_pick(head, pass, targets->pick),
                          head->normed, pass->scratch->exchange);
    for (int64_t first = 0; first < rows.count; first += head->chunk) {
        CrossEntropy loss = chunk_forward(head, params, pass, &rows, first);
        pass->device->backend->score_targets(pass->device, &loss);
    }
    TokenScores scores = scores_by_token(head, pass, &rows, true);
    scores.sentences = sentences;
    return scores;
}

/* The linear layer that takes the norm's result, and the gradient of its own. */
typedef struct {
    const Linear *linear;
    const Params *params;
    const void *d_y;
} FirstLayer;

/* From the gradient of a chunk's logits, in their place, back to that layer. */
static FirstLayer logits_backward(const Head *head, const HeadParams *params, const Pass *pass,
                                  int64_t count) {
    const Transform *transform = &head->transform;
    const void *d_logits = head->chunk_logits;
    if (!transform_exists(transform))
        return (FirstLayer){&head->logits, matrix_of(head, params), d_logits};
    added_rows_gradient(
        head->bias, &params->own, pass,
        (SumRows){.tokens = count, .width = head->logits.out, .period = 1, .x = d_logits});
    linear_backward(&head->logits, matrix_of(head, params), pass, count, transform->out, d_logits,
                    transform->out);
    return (FirstLayer){&transform->dense, &params->own,
                        transform_backward(transform, &params->own, pass, count)};
}

/* The teacher's rows are the student's, and its scores are their divergences. */
static Rows teacher_rows(const Targets *targets, TokenPick pick) {
    const Teacher *teacher = targets->teacher;
    const Head *head = teacher->head;
    begin(head, teacher->params, teacher->pass, teacher->hidden, head->normed);
    return take_rows(head, teacher->pass, targets, pick, head->normed,
                     teacher->pass->scratch->exchange);
}

/* Turns the logits of a student's chunk into their gradient. */
static void distill_chunk(const Rows *taught, CrossEntropy student, int64_t first) {
    const Teacher *teacher = taught->targets.teacher;
    const Head *head = teacher->head;
    const Pass *pass = teacher->pass;
    Collective *group = pass_mesh(pass)->groups[GROUP_TENSOR];
    CrossEntropy own = chunk_logits(head, teacher->params, pass, taught, first);
    assert(own.tokens == student.tokens && own.stride == student.stride);
    Distill op = {student, own.logits, teacher->weight, teacher->temperature, NULL, own.losses};
    if (group) {
        op.statistics = head->taught + group->rank * own.tokens;
        pass->device->backend->distill_statistics(pass->device, &op);
        collective_all_gather(group, DTYPE_F32, own.tokens * (int64_t)sizeof(DistillStatistics) / 4,
                              op.statistics, head->taught);
        op.statistics = head->taught;
        op.student.parts = group->size;
    }
    pass->device->backend->distill(pass->device, &op);
}

/* Gives the rows their weights. It scores the first chunk last, and so has that one's logits. */
static CrossEntropy weigh_rows(const Head *head, const HeadParams *params, const Pass *pass,
                               Rows *rows) {
    CrossEntropy loss = {0};
    span_begin(pass->device, COST_FORWARD, "scores");
    for (int64_t chunk = divide_up(rows->count, head->chunk) - 1; chunk >= 0; chunk--) {
        loss = chunk_forward(head, params, pass, rows, chunk * head->chunk);
        pass->device->backend->score_targets(pass->device, &loss);
    }
    const Weigher *weigher = &rows->targets.weigher;
    const float *weights =
        weigher->weigh(weigher->context, scores_by_token(head, pass, rows, false).nll);
    if (rows->pick.tokens)
        token_pick_gather_values(&rows->pick, pass, weights, head->picked_weights);
    loss.weights = rows->targets.weights = rows->pick.tokens ? head->picked_weights : weights;
    span_end(pass->device);
    return loss;
}

static void weigh_gradient(const Weigher *weigher, const Pass *pass, const float *nll,
                           void *d_hidden) {
    pass_scale(pass, (Scale){.tokens = pass->tokens,
                             .width = pass->hidden,
                             .in = d_hidden,
                             .out = d_hidden,
                             .row_factors = weigher->weigh(weigher->context, nll)});
}

/* Picked rows need no memory of their own. Until the norm's backward pass d_hidden is free, and
 * holds first the norm's result and then the rows' gradient. */
void *head_forward_backward(const Head *head, const HeadParams *params, const Pass *pass,
                            Hidden hidden, const Targets *targets, TokenScores *scores) {
    TokenPick pick = rounded_pick(head, pass, targets->pick);
    void *d_hidden = pass->scratch->d_hidden;
    void *d_x = pick.tokens ? d_hidden : pass->scratch->exchange;
    NormBuffers kept = begin(head, params, pass, hidden, pick.tokens ? d_hidden : head->normed);
    SentenceScores sentences = {0};
    const void *d_besides = NULL;
    if (next_sentence_exists(&head->next_sentence))
        d_besides = next_sentence_forward_backward(&head->next_sentence, &params->own, pass,
                                                   pass_own_rows(pass, kept.normed),
                                                   &targets->sentences, &sentences);
    Rows rows = take_rows(head, pass, targets, pick, kept.normed, head->normed);
    kept.normed = rows.x;
    const Teacher *teacher = targets->teacher;
    Rows taught = teacher ? teacher_rows(targets, pick) : (Rows){0};
    bool weighs_first = targets->weigher.weigh && head_trains(head, &params->own);
    CrossEntropy at_hand = weighs_first ? weigh_rows(head, params, pass, &rows) : (CrossEntropy){0};
    HeadParams of_chunk = *params;
    for (int64_t first = 0; first < rows.count; first += head->chunk) {
        span_begin(pass->device, COST_FORWARD, "logits and loss");
        CrossEntropy loss =
            weighs_first && first == 0
                ? at_hand
                : (teacher ? chunk_logits : chunk_forward)(head, params, pass, &rows, first);
        if (teacher)
            distill_chunk(&taught, loss, first);
        else
            pass->device->backend->cross_entropy(pass->device, &loss);
        span_end(pass->device);
        FirstLayer layer = logits_backward(head, &of_chunk, pass, loss.tokens);
        if (first + loss.tokens < rows.count)
            linear_backward(layer.linear, layer.params, pass, loss.tokens,
                            pass_rows(pass, rows.x, first), layer.d_y, pass_rows(pass, d_x, first));
        else
            normed_linear_backward(&(NormedLinear){.norm = &head->norm,
                                                   .linear = layer.linear,
                                                   .norm_params = &params->own,
                                                   .linear_params = layer.params,
                                                   .kept = kept,
                                                   .pick = pick,
                                                   .first = first,
                                                   .d_besides = d_besides,
                                                   .starts = true,
                                                   .gathers = !head->after_cut},
                                   pass, layer.d_y, d_hidden);
        params_accumulate(&of_chunk.own);
        params_accumulate(&of_chunk.embedding);
    }
    if (teacher)
        scores_by_token(teacher->head, teacher->pass, &taught, false);
    *scores = scores_by_token(head, pass, &rows, false);
    scores->sentences = sentences;
    if (targets->weigher.weigh && !weighs_first)
        weigh_gradient(&targets->weigher, pass, scores->nll, d_hidden);
    return d_hidden;
}

const void *head_last_logits(const Head *head, const HeadParams *params, const Pass *pass,
                             Hidden hidden) {
    begin(head, params, pass, hidden, head->normed);
    make_logits(head, params, pass, pass_rows(pass, head->normed, pass->tokens - 1), 1);
    return head->chunk_logits;
}
