#include "engine/plan/time/unit_time.h"

#include "models/layers/split_linear.h"

/* How often each operation reads or writes its tensor, forward and backward. */
typedef struct {
    int forward, backward;
} Sweeps;

static const Sweeps NORM = {4, 4}, IN_PLACE = {2, 2}, HEAD_NORM = {3, 3},
                    GATED = {GATED_FORWARD, GATED_BACKWARD}, UNGATED = {2, 3},
                    DISPATCH_AND_COMBINE = {3, 5}, ROUTING = {8, 4}, CONVOLUTION = {2, 6},
                    PACKING = {3, 3}, LOOKUP = {2, 5}, LOSS = {3, 0};

/* Expanding NF4 writes each element once, and reads about 0.3 of its size. */
static const double NF4_EXPANSION = 1.3;

/* In sweeps over a tensor in bf16: reading it, and reading or writing its codes in FP8. */
static const double READ = 1, CODES = 0.5;

/* Of the exchange of experts' rows, the first round's dispatch and the last one's return show. */
static const double EXPOSED_ROUNDS = 0.3;

/* A unit that is being priced. */
typedef struct {
    const Prices *prices;
    const ShardedModel *model;
    const Mesh *mesh;
    PassSize size;
    double tokens, own, hidden; /* the first two as in Pass */
    UnitTime time;
} Bill;

/* The least recomputation that repeats an operation's forward pass. */
#define NEVER_AGAIN ((Recompute)(RECOMPUTE_FULL + 1))

static void add(Bill *bill, Seconds forward, Seconds backward, Recompute repeats) {
    seconds_add(&bill->time.forward, forward);
    seconds_add(&bill->time.backward, backward);
    if (bill->model->settings.recompute >= repeats)
        seconds_add(&bill->time.again, forward);
}

static void add_compute(Bill *bill, double forward, double backward, Recompute repeats) {
    add(bill, (Seconds){forward, 0}, (Seconds){backward, 0}, repeats);
}

static void add_sweeps(Bill *bill, Sweeps sweeps, double elements, Recompute repeats) {
    add_compute(bill, price_sweeps(bill->prices, 1, sweeps.forward * elements),
                price_sweeps(bill->prices, 1, sweeps.backward * elements), repeats);
}

static double element_bytes(const Bill *bill) {
    return (double)dtype_size(bill->size.dtype);
}

static const State *state_of(const Bill *bill, int tensor) {
    return &bill->model->groups[bill->model->table.tensors[tensor].group].state;
}

/* The matmuls of y = x · Wᵀ. */
typedef struct {
    double forward, input_gradient, weight_gradient;
} LinearTime;

/* W is [out, in] for each of `stack` experts, which share the rows evenly. Its gradient is read and
 * written, and NF4 is expanded for each use. */
static LinearTime matrix_time(const Bill *bill, int weight, double rows, double stack, double in,
                              double out) {
    const Prices *prices = bill->prices;
    const State *state = state_of(bill, weight);
    DType dtype = bill->size.dtype;
    double each = rows / stack, size = element_bytes(bill);
    double sum_bytes = 2 * (double)dtype_size(state->settings.gradient_dtype);
    double expand =
        state_is_nf4(state) ? price_sweeps(prices, 1, NF4_EXPANSION * stack * in * out) : 0;
    Load forward = matmul_load(dtype, each, out, in, size),
         gradient = matmul_load(dtype, out, in, each, sum_bytes);
    double either =
        expand + price_matmul(prices, (Load){stack * forward.flops, stack * forward.bytes});
    return (LinearTime){
        either, either,
        state->settings.trainable
            ? price_matmul(prices, (Load){stack * gradient.flops, stack * gradient.bytes})
            : 0};
}

static bool is_fp8(const Bill *bill, const Linear *linear) {
    return bill->model->settings.fp8 && linear->fp8.fits;
}

/* The same with the casts of linear_fp8.h. xᵀ is written with x, unless the backward pass
 * recomputes: then it has a cast of its own. */
static LinearTime fp8_matrix_time(const Bill *bill, const Linear *linear, double rows) {
    const Prices *prices = bill->prices;
    const State *state = state_of(bill, linear->parts[0].weight);
    double in = (double)linear->in, out = (double)linear->out, size = element_bytes(bill);
    double use = price_fp8_matmul(prices, matmul_load(DTYPE_E4M3, rows, out, in, size));
    LinearTime time = {use + price_sweeps(prices, 1, (READ + CODES) * rows * in),
                       use + price_sweeps(prices, 1, (READ + CODES) * rows * out), 0};
    if (state->settings.fp8) {
        time.input_gradient += price_sweeps(prices, 1, 2 * CODES * in * out);
    } else {
        double cast = price_sweeps(prices, 2, (NF4_EXPANSION + READ + CODES) * in * out);
        time.forward += cast + price_sweeps(prices, 1, READ * in * out);
        time.input_gradient += cast;
    }
    if (!state->settings.trainable)
        return time;
    bool casts_again = bill->model->settings.recompute != RECOMPUTE_NONE;
    double sum_bytes = 2 * (double)dtype_size(state->settings.gradient_dtype);
    time.weight_gradient =
        price_fp8_matmul(prices, matmul_load(DTYPE_E4M3, out, in, rows, sum_bytes)) +
        price_sweeps(prices, casts_again, rows * (CODES * (in + out) + casts_again * READ * in));
    return time;
}

/* What the adapter adds to y and to x's gradient is read first. */
static void add_adapter(const Bill *bill, LinearTime *time, LinearTime a, LinearTime b, double rows,
                        double in, double out) {
    time->forward += a.forward + b.forward + price_sweeps(bill->prices, 1, rows * out);
    time->input_gradient +=
        a.input_gradient + b.input_gradient + price_sweeps(bill->prices, 1, rows * in);
    time->weight_gradient += a.weight_gradient + b.weight_gradient;
}

/* The input is rounded for each of the two matmuls that take it. */
static void add_rounding(const Bill *bill, InputRounding rounding, double elements,
                         LinearTime *time) {
    double seconds = rounding ? price_sweeps(bill->prices, 1, IN_PLACE.forward * elements) : 0;
    time->forward += seconds;
    time->weight_gradient += time->weight_gradient > 0 ? seconds : 0;
}

static LinearTime linear_time(const Bill *bill, const Linear *linear, double rows) {
    double in = (double)linear->in, out = (double)linear->out;
    LinearTime time = is_fp8(bill, linear)
                          ? fp8_matrix_time(bill, linear, rows)
                          : matrix_time(bill, linear->parts[0].weight, rows, 1, in, out);
    add_rounding(bill, linear->rounding, rows * in, &time);
    if (linear->parts[0].bias != NO_TENSOR)
        time.weight_gradient += price_sweeps(bill->prices, 1, rows * out);
    const Lora *lora = &linear->lora;
    if (lora->count == 0)
        return time;
    double rank = (double)lora->rank, adapted = 0;
    for (int i = 0; i < lora->count; i++)
        adapted += (double)lora->pairs[i].rows;
    LinearTime a = matrix_time(bill, lora->pairs[0].a, rows, 1, in, lora->count * rank);
    LinearTime b = matrix_time(bill, lora->pairs[0].b, lora->count * rows, lora->count, rank,
                               adapted / lora->count);
    add_adapter(bill, &time, a, b, rows, in, adapted);
    if (bill->model->settings.recompute == RECOMPUTE_FULL) /* A's result is not kept */
        time.weight_gradient += a.forward;
    return time;
}

static LinearTime add_matmuls(Bill *bill, LinearTime time, Recompute repeats) {
    add_compute(bill, time.forward, time.input_gradient + time.weight_gradient, repeats);
    return time;
}

static LinearTime add_linear(Bill *bill, const Linear *linear, double rows, Recompute repeats) {
    return linear->part_count ? add_matmuls(bill, linear_time(bill, linear, rows), repeats)
                              : (LinearTime){0};
}

static void add_expert_linear(Bill *bill, const ExpertLinear *linear, double rows) {
    double stack = (double)linear->experts, in = (double)linear->in, out = (double)linear->out;
    LinearTime time = matrix_time(bill, linear->weight, rows, stack, in, out);
    add_rounding(bill, linear->rounding, rows * in, &time);
    double rank = (double)linear->a.out;
    if (rank > 0) {
        LinearTime a = matrix_time(bill, linear->a.tensor, rows, stack, in, rank);
        add_adapter(bill, &time, a, matrix_time(bill, linear->b.tensor, rows, stack, rank, out),
                    rows, in, out);
        time.weight_gradient += a.forward; /* its result is never kept */
    }
    add_matmuls(bill, time, RECOMPUTE_FULL);
}

/* Unless the matmul after it is repeated, its own backward pass gives its result again. */
static void add_activation(Bill *bill, FeedForwardKind kind, double elements,
                           Recompute last_repeats) {
    Recompute recompute = bill->model->settings.recompute;
    add_sweeps(bill, feed_forward_is_gated(kind) ? GATED : UNGATED, elements, last_repeats);
    if (recompute != RECOMPUTE_NONE && recompute < last_repeats)
        bill->time.again.compute += price_sweeps(bill->prices, 0, elements);
}

/* Gives its first layer's matmuls. The last layer's result is not saved, so is seldom repeated. */
static LinearTime add_mlp(Bill *bill, const FeedForward *mlp, double rows, Recompute last_repeats) {
    add_activation(bill, mlp->kind, rows * (double)mlp->down.in, last_repeats);
    add_linear(bill, &mlp->down, rows, last_repeats);
    return add_linear(bill, &mlp->gate_up, rows, RECOMPUTE_FULL);
}

/* Rows go out and come back in rounds, beside the experts' own work. */
static void add_routed_traffic(Bill *bill, double rows, const UnitTime *before) {
    int ranks = mesh_group_size(bill->mesh, GROUP_EXPERT);
    double sent = rows * bill->hidden * element_bytes(bill) * (ranks - 1) / ranks;
    double both = 2 * price_all_to_all(bill->prices, bill->mesh, GROUP_EXPERT, sent);
    double ends = EXPOSED_ROUNDS * both;
    double forward = bill->time.forward.compute - before->forward.compute;
    double backward = bill->time.backward.compute - before->backward.compute;
    add(bill, (Seconds){0, ends + price_exposed(bill->prices, both - ends, forward)},
        (Seconds){0, ends + price_exposed(bill->prices, both - ends, backward)}, RECOMPUTE_FULL);
}

static void add_experts(Bill *bill, const Experts *experts) {
    const ExpertSpec *spec = &experts->router.spec;
    double rows = bill->own * (double)spec->chosen;
    add_linear(bill, &experts->router.logits, bill->own, RECOMPUTE_FULL);
    add_sweeps(bill, ROUTING, bill->own * (double)spec->count, RECOMPUTE_FULL);
    add_sweeps(bill, DISPATCH_AND_COMBINE, rows * bill->hidden, RECOMPUTE_FULL);
    if (experts->has_shared)
        add_mlp(bill, &experts->shared.mlp, bill->own, RECOMPUTE_FULL);
    UnitTime before = bill->time;
    add_expert_linear(bill, &experts->mlp.gate_up, rows);
    add_activation(bill, experts->mlp.kind, rows * (double)experts->mlp.down.in, RECOMPUTE_FULL);
    add_expert_linear(bill, &experts->mlp.down, rows);
    add_routed_traffic(bill, rows, &before);
}

/* Examples are priced as rows of the length that the mean token's document has. More tokens lie in
 * the longer ones, so with lengths that are spread evenly that is 4/3 of the mean. */
static double attention_seconds(const Bill *bill, const Mixer *mixer) {
    const ExampleSizes *examples = &bill->model->settings.examples;
    PassSize size = bill->size;
    if (examples->documents) {
        int64_t length = round_up(min64(examples->usual * 4 / 3, examples->longest), 8);
        size = (PassSize){size.dtype, examples->documents, length, length, .tokens = size.tokens};
    }
    AttentionShape shape;
    mixer_attention_shape(mixer, &size, SHARE_LARGEST, &shape);
    double share =
        (double)(bill->size.rows * bill->size.seq_len) / (double)(size.rows * size.seq_len);
    return shape.heads ? share * price_attention(bill->prices, &shape) : 0;
}

static void add_attention(Bill *bill, const Mixer *mixer, const AttentionSpec *spec) {
    double forward = attention_seconds(bill, mixer);
    add_compute(bill, forward, ATTENTION_BACKWARD * forward, RECOMPUTE_FULL);
    double heads = bill->tokens * (double)(spec->heads + spec->kv_heads);
    if (spec->rotary_size)
        add_sweeps(bill, IN_PLACE, heads * (double)spec->rotary_size, RECOMPUTE_FULL);
    if (spec->qk_norm != QK_NORM_NONE)
        add_sweeps(bill, HEAD_NORM, heads * (double)spec->head_size, RECOMPUTE_FULL);
    if (spec->gated)
        add_sweeps(bill, GATED, bill->tokens * (double)mixer_output(mixer)->in, RECOMPUTE_FULL);
}

static void add_delta(Bill *bill, const GatedDelta *delta) {
    DeltaShape shape = gated_delta_shape(delta, &bill->size, SHARE_LARGEST);
    double forward = price_delta(bill->prices, &shape),
           tokens = (double)(shape.batch * shape.seq_len);
    add_compute(bill, forward, DELTA_BACKWARD * forward, RECOMPUTE_FULL);
    add_sweeps(bill, CONVOLUTION, tokens * (double)delta_channels(&shape), RECOMPUTE_SELECTIVE);
    add_sweeps(bill, HEAD_NORM, bill->tokens * (double)delta->output.in, RECOMPUTE_FULL);
    add_sweeps(bill, GATED, bill->tokens * (double)delta->output.in, RECOMPUTE_FULL);
}

/* Nothing runs beside the two all-to-alls of a pass. Their rows are packed and copied first. */
static void add_head_exchange(Bill *bill, const HeadExchange *exchange) {
    if (exchange->ranks == 1)
        return;
    const PassSize *size = &bill->size;
    Seconds passes[2];
    for (int backward = 0; backward < 2; backward++) {
        int64_t sent =
            head_exchange_bytes_sent(exchange, size->dtype, size->rows * size->seq_len, backward);
        passes[backward] = (Seconds){
            0, 2 * price_all_to_all(bill->prices, bill->mesh, GROUP_CONTEXT, (double)sent / 2)};
    }
    add(bill, passes[0], passes[1], RECOMPUTE_FULL);
    add_sweeps(bill, PACKING,
               bill->tokens * (double)(exchange->inputs.stride + exchange->result.stride),
               RECOMPUTE_FULL);
}

/* Gives its input layer's matmuls. */
static LinearTime add_mixer(Bill *bill, const Mixer *mixer, Recompute last_repeats) {
    switch (mixer->kind) {
    case MIXER_ATTENTION: add_attention(bill, mixer, &mixer->attention.spec); break;
    case MIXER_DELTA: add_delta(bill, &mixer->delta); break;
    case MIXER_LATENT:
        add_linear(bill, &mixer->latent.query.up, bill->tokens, RECOMPUTE_FULL);
        add_linear(bill, &mixer->latent.kv.up, bill->tokens, RECOMPUTE_FULL);
        add_sweeps(bill, IN_PLACE, bill->tokens * (double)mixer->latent.heads.qkv.out,
                   RECOMPUTE_FULL);
        add_attention(bill, mixer, &mixer->latent.heads.spec);
        break;
    }
    add_head_exchange(bill, mixer_exchange(mixer));
    add_linear(bill, mixer_output(mixer), bill->tokens, last_repeats);
    return add_linear(bill, mixer_input(mixer), bill->tokens, RECOMPUTE_FULL);
}

/* Of the hidden states, among the tensor ranks. */
static double exchange_seconds(const Bill *bill) {
    double sent =
        (bill->mesh->size[AXIS_TENSOR] - 1) * bill->own * bill->hidden * element_bytes(bill);
    return price_ring(bill->prices, bill->mesh, GROUP_TENSOR, sent);
}

/* What a split layer's forward pass takes beyond one matmul of all the tokens, if it runs in
 * chunks. */
static Seconds chunked_seconds(const Bill *bill, const Linear *linear, ExchangeKind kind,
                               int near) {
    const Prices *prices = bill->prices;
    int ranks = bill->mesh->size[AXIS_TENSOR];
    double part = bill->own * bill->hidden, chunk = linear_time(bill, linear, bill->own).forward;
    double send =
        price_send(prices, 0, near == ranks ? 0 : prices->node_ranks, part * element_bytes(bill));
    double sum = kind == EXCHANGE_SUM ? price_sweeps(prices, 1, (ranks + 1) * part) : 0;
    return (Seconds){ranks * chunk - linear_time(bill, linear, bill->tokens).forward + sum,
                     (ranks - 1) * price_exposed(prices, send, chunk)};
}

static void add_split_exchange(Bill *bill, const Linear *linear, ExchangeKind kind,
                               Recompute repeats) {
    const ShardedModel *model = bill->model;
    int near = mesh_group_near(bill->mesh, GROUP_TENSOR, bill->prices->node_ranks);
    Params params = {.table = &model->table, .groups = model->groups};
    Pass pass = *model->passes;
    pass.share = (int64_t)bill->own;
    Seconds whole = {0, exchange_seconds(bill)},
            chunked = chunked_seconds(bill, linear, kind, near);
    bool in_chunks = bill->prices->at_best ? seconds_total(chunked) < seconds_total(whole)
                                           : split_linear_is_chunked(linear, &params, &pass, near);
    add(bill, in_chunks && !is_fp8(bill, linear) ? chunked : whole, (Seconds){0}, repeats);
}

static void add_forward_exchanges(Bill *bill, const Block *block, Recompute last_repeats) {
    if (bill->mesh->size[AXIS_TENSOR] == 1)
        return;
    add_split_exchange(bill, mixer_input(&block->mixer), EXCHANGE_GATHER, RECOMPUTE_FULL);
    add_split_exchange(bill, mixer_output(&block->mixer), EXCHANGE_SUM,
                       block->parallel_residual ? last_repeats : RECOMPUTE_FULL);
    if (!block_has_mlp(block))
        return;
    add_split_exchange(bill, &block->feed_forward.gate_up, EXCHANGE_GATHER, RECOMPUTE_FULL);
    add_split_exchange(bill, &block->feed_forward.down, EXCHANGE_SUM, last_repeats);
}

/* Two of them run beside the weight's gradient
 * of each branch's first layer, and those of selective recomputation beside what comes first. */
static void add_backward_exchanges(Bill *bill, const Block *block, LinearTime mixer,
                                   LinearTime mlp) {
    const Prices *prices = bill->prices;
    Recompute recompute = bill->model->settings.recompute;
    int forward = block_forward_exchanges(block), plain = block_exchanges(block, RECOMPUTE_NONE);
    int beside = block_has_mlp(block) ? 4 : 2;
    double each = exchange_seconds(bill);
    if (recompute == RECOMPUTE_SELECTIVE)
        bill->time.again.traffic += price_exposed(
            prices, (block_exchanges(block, recompute) - plain) * each, mlp.input_gradient);
    bill->time.backward.traffic += (plain - forward - beside) * each +
                                   price_exposed(prices, 2 * each, mixer.weight_gradient) +
                                   price_exposed(prices, (beside - 2) * each, mlp.weight_gradient);
}

/* A pass that finds the amax of an FP8 layer's x, and one for that of its d_y. */
static void add_amaxes(Bill *bill, const Linear *linear, bool of_input, bool of_gradient) {
    if (is_fp8(bill, linear))
        add_compute(
            bill,
            price_sweeps(bill->prices, of_input, of_input * bill->tokens * (double)linear->in),
            price_sweeps(bill->prices, of_gradient,
                         of_gradient * bill->tokens * (double)linear->out),
            NEVER_AGAIN);
}

/* The other amaxes come from the activation, and from norms that have all the tokens. */
static void add_block_amaxes(Bill *bill, const Block *block) {
    bool is_split = bill->mesh->size[AXIS_TENSOR] > 1;
    add_amaxes(bill, mixer_input(&block->mixer), is_split, true);
    add_amaxes(bill, mixer_output(&block->mixer), true, is_split);
    add_amaxes(bill, &block->feed_forward.gate_up, is_split, false);
    add_amaxes(bill, &block->feed_forward.down, false, true);
}

static void add_block(Bill *bill, const Block *block) {
    Recompute last_repeats = block->post_norms ? RECOMPUTE_FULL : NEVER_AGAIN;
    double stream = bill->own * bill->hidden;
    for (int branch = 0; branch < 2; branch++) {
        add_sweeps(bill, NORM, stream, RECOMPUTE_SELECTIVE);
        if (block->post_norms)
            add_sweeps(bill, NORM, stream, RECOMPUTE_FULL);
    }
    LinearTime mixer =
        add_mixer(bill, &block->mixer, block->parallel_residual ? last_repeats : RECOMPUTE_FULL);
    LinearTime mlp = {0};
    if (block_has_mlp(block))
        mlp = add_mlp(bill, &block->feed_forward, bill->tokens, last_repeats);
    if (block_has_experts(block))
        add_experts(bill, &block->experts);
    add_linear(bill, &block->input_branch.gate, bill->own, RECOMPUTE_FULL);
    add_linear(bill, &block->input_branch.projection, bill->own, RECOMPUTE_FULL);
    add_block_amaxes(bill, block);
    add_forward_exchanges(bill, block, last_repeats);
    add_backward_exchanges(bill, block, mixer, mlp);
}

static void add_embedding(Bill *bill, const Embedding *embedding) {
    add_sweeps(bill, LOOKUP, bill->tokens * bill->hidden, NEVER_AGAIN);
    add_linear(bill, &embedding->layer_inputs.projection, bill->own, NEVER_AGAIN);
    if (embedding->encoder.token_types) {
        add_sweeps(bill, LOOKUP, 2 * bill->own * bill->hidden, NEVER_AGAIN);
        add_sweeps(bill, NORM, bill->own * bill->hidden, NEVER_AGAIN);
        bill->time.backward.traffic += exchange_seconds(bill);
    }
    bill->time.forward.traffic += exchange_seconds(bill);
}

/* Of a chunk: an encoder's transform, the logits and their bias. */
static LinearTime logits_time(const Bill *bill, const Head *head, double rows) {
    LinearTime time = linear_time(bill, &head->logits, rows);
    if (!transform_exists(&head->transform))
        return time;
    LinearTime dense = linear_time(bill, &head->transform.dense, rows);
    double logits = rows * (double)head->logits.out, inner = rows * bill->hidden;
    time.forward += dense.forward + price_sweeps(bill->prices, 3,
                                                 IN_PLACE.forward * logits +
                                                     (UNGATED.forward + NORM.forward) * inner);
    time.input_gradient +=
        dense.input_gradient +
        price_sweeps(bill->prices, 2, (UNGATED.backward + NORM.backward) * inner);
    time.weight_gradient += dense.weight_gradient + price_sweeps(bill->prices, 1, logits);
    return time;
}

/* Tensor ranks gather its input, then each chunk's statistics, and exchange twice backward. */
static void add_head(Bill *bill, const Head *head) {
    double targets = model_target_share(bill->model->config) * bill->tokens;
    double chunks = ceil(targets / (double)head->chunk), rows = targets / chunks;
    LinearTime logits = logits_time(bill, head, rows);
    double loss = price_sweeps(bill->prices, 1, LOSS.forward * rows * (double)head->logits.out);
    double statistics =
        (bill->mesh->size[AXIS_TENSOR] - 1) * rows * (double)sizeof(LogitStatistics);
    double exchange = exchange_seconds(bill);
    double norm = price_sweeps(bill->prices, 1, NORM.forward * bill->own * bill->hidden);
    Seconds forward = {norm + chunks * (logits.forward + loss),
                       exchange +
                           chunks * price_ring(bill->prices, bill->mesh, GROUP_TENSOR, statistics)};
    const ShardedModel *model = bill->model;
    if (model->settings.weighs_scores && model->settings.backward &&
        head_trains(head, &(Params){.table = &model->table, .groups = model->groups}))
        forward.compute += (chunks - 1) * logits.forward + chunks * loss;
    bill->time.backward =
        (Seconds){norm + chunks * (logits.input_gradient + logits.weight_gradient),
                  price_exposed(bill->prices, 2 * exchange, logits.weight_gradient)};
    seconds_add(bill->model->settings.backward ? &bill->time.backward : &bill->time.forward,
                forward);
}

UnitTime unit_time(const Prices *prices, const ShardedModel *model, int unit) {
    const ModelSettings *settings = &model->settings;
    const Mesh *mesh = model->parallel.mesh;
    PassSize size = sharded_model_pass_size(model, sharded_model_usual_length(model));
    Bill bill = {.prices = prices,
                 .model = model,
                 .mesh = mesh,
                 .size = size,
                 .tokens = (double)size.tokens,
                 .own = (double)divide_up(size.tokens, mesh->size[AXIS_TENSOR]),
                 .hidden = (double)model->config->hidden};
    if (unit == EMBEDDING_UNIT)
        add_embedding(&bill, &model->decoder.embedding);
    else if (unit == head_unit(&model->table))
        add_head(&bill, &model->decoder.head);
    else
        add_block(&bill, &model->decoder.blocks[unit - block_unit(0)]);
    bool goes_backward = settings->backward && unit >= model->lowest_trained;
    return goes_backward ? bill.time : (UnitTime){.forward = bill.time.forward};
}
