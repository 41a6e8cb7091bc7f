/* The router. A warp takes a token, and each of its lanes every 32nd expert. */
#include "kernels/cuda/common/threads.cuh"

struct BestRank {
    __device__ int64_t operator()(int64_t a, int64_t b) const { return max64(a, b); }
};

/* A bit for each group that the token may choose from. Lane g ranks group g. */
static __device__ unsigned kept_groups(const Route &op, const float *row, int lane) {
    if (op.rule.kept_groups == op.rule.groups)
        return ~0u;
    const int64_t own = lane < op.rule.groups ? route_group_rank(&op, row, lane) : -1;
    int64_t last = INT64_MAX;
    for (int kept = 0; kept < op.rule.kept_groups; kept++)
        last = lanes_reduce(own < last ? own : -1, BestRank());
    return __ballot_sync(0xFFFFFFFFu, own >= last);
}

/* Each round finds the best that ranks below the last, so nothing is marked or stored. */
static __device__ void choose_experts(const Route &op, const float *row, int32_t *choices,
                                      int lane) {
    const int experts = (int)op.routing.experts, members = experts / (int)max64(op.rule.groups, 1);
    const unsigned groups = kept_groups(op, row, lane);
    int64_t last = INT64_MAX;
    for (int j = 0; j < op.routing.chosen; j++) {
        int64_t best = -1;
        for (int expert = lane; expert < experts; expert += WARP) {
            const int64_t rank = route_rank(route_merit(&op, row, expert), expert);
            if (rank < last && groups >> expert / members & 1)
                best = max64(best, rank);
        }
        last = lanes_reduce(best, BestRank());
        if (lane == 0)
            choices[j] = route_ranked_number(last);
    }
}

static __device__ void take_softmax(float *row, int experts, int lane) {
    float largest = -INFINITY, sum = 0;
    for (int expert = lane; expert < experts; expert += WARP)
        largest = fmaxf(largest, row[expert]);
    largest = lanes_reduce(largest, Max());
    for (int expert = lane; expert < experts; expert += WARP)
        sum += fast_exp(row[expert] - largest);
    sum = lanes_reduce(sum, Sum());
    for (int expert = lane; expert < experts; expert += WARP)
        row[expert] = fast_exp(row[expert] - largest) / sum;
}

template <typename T>
static __global__ void route_forward(Route op) {
    const int experts = (int)op.routing.experts, chosen = (int)op.routing.chosen;
    const int lane = threadIdx.x % WARP;
    FOR_EACH_ITEM(item, op.routing.tokens * WARP) {
        const int64_t t = item / WARP;
        float *row = op.routing.scores + t * experts;
        int32_t *choices = op.routing.choices + t * chosen;
        if (routing_is_padding(&op.routing, t)) {
            for (int j = lane; j < chosen && !op.has_chosen; j += WARP)
                choices[j] = NOT_ROUTED;
            continue;
        }
        for (int expert = lane; expert < experts; expert += WARP) {
            const float logit =
                row[expert] + (op.bias ? to_float(((const T *)op.bias)[expert]) : 0);
            row[expert] = op.rule.sigmoid ? sigmoid(logit) : logit;
        }
        __syncwarp();
        if (!op.has_chosen)
            choose_experts(op, row, choices, lane);
        if (!op.rule.sigmoid)
            take_softmax(row, experts, lane);
        __syncwarp();
        for (int j = lane; j < chosen; j += WARP)
            op.weights[t * chosen + j] =
                row[choices[j]] * ((float)op.rule.scale / route_divisor(&op, t));
    }
}

extern "C" void launch_route_forward(cudaStream_t stream, const Route *op) {
    auto kernel = FOR_DTYPE(op->dtype, route_forward);
    LAUNCH_FLAT(kernel, op->routing.tokens * WARP, stream, *op);
}

template <typename T>
static __global__ void route_backward(Route op) {
    const Routing &routing = op.routing;
    const int experts = (int)routing.experts, lane = threadIdx.x % WARP;
    FOR_EACH_ITEM(item, routing.tokens * WARP) {
        const int64_t t = item / WARP, sequence = routing_sequence(&routing, t);
        const float *row = routing.scores + t * experts;
        T *d_row = (T *)op.d_logits + t * experts;
        if (routing_is_padding(&routing, t)) {
            for (int expert = lane; expert < experts; expert += WARP)
                set_rounded(&d_row[expert], 0);
            continue;
        }
        const float weighted = route_weighted_gradient(&op, t);
        const float spread = op.rule.rescale ? weighted / route_divisor(&op, t) : 0;
        const float *counts = routing.counts ? routing.counts + sequence * experts : NULL;
        const float factor = counts ? route_balance_gradient(&op, sequence) : 0;

        /* A softmax passes a part of every score's gradient to every logit. */
        float mean = 0;
        for (int expert = lane; counts && expert < experts; expert += WARP)
            mean += row[expert] * factor * counts[expert];
        mean = lanes_reduce(mean, Sum()) + (op.rule.sigmoid || op.rule.rescale ? 0 : weighted);
        for (int expert = lane; expert < experts; expert += WARP) {
            float d_logit = row[expert] * ((counts ? factor * counts[expert] : 0) - mean);
            for (int64_t j = t * routing.chosen; j < (t + 1) * routing.chosen; j++)
                if (routing.choices[j] == expert)
                    d_logit += route_choice_gradient(&op, j, row[expert], spread);
            set_rounded(&d_row[expert], d_logit);
        }
    }
}

extern "C" void launch_route_backward(cudaStream_t stream, const Route *op) {
    auto kernel = FOR_DTYPE(op->dtype, route_backward);
    LAUNCH_FLAT(kernel, op->routing.tokens * WARP, stream, *op);
}

/* Eight scores are a sector of memory. */
constexpr int TALLIED_EXPERTS = 8, MAX_TALLY_SLICES = MAX_BLOCK / TALLIED_EXPERTS;

/* A block takes a few experts of one sequence, whose tokens its threads share in slices. */
static __global__ void __launch_bounds__(MAX_BLOCK, 1) balance_tally(BalanceTerms op) {
    __shared__ float counts[MAX_TALLY_SLICES][TALLIED_EXPERTS];
    __shared__ float sums[MAX_TALLY_SLICES][TALLIED_EXPERTS];
    const int slices = blockDim.x / TALLIED_EXPERTS;
    const Routing &routing = op.routing;
    const int64_t bands = divide_up(routing.experts, TALLIED_EXPERTS),
                  sequence = blockIdx.x / bands;
    const int slice = threadIdx.x / TALLIED_EXPERTS, column = threadIdx.x % TALLIED_EXPERTS;
    const int64_t expert = blockIdx.x % bands * TALLIED_EXPERTS + column;
    const int64_t end = expert < routing.experts ? routing_end(&routing, sequence) : 0;
    float count = 0, sum = 0;
    for (int64_t t = routing_begin(&routing, sequence) + slice; t < end; t += slices) {
        sum += routing.scores[t * routing.experts + expert];
        for (int64_t j = t * routing.chosen; j < (t + 1) * routing.chosen; j++)
            count += routing.choices[j] == expert;
    }
    counts[slice][column] = count, sums[slice][column] = sum;
    __syncthreads();
    if (slice > 0 || expert >= routing.experts)
        return;
    for (int other = 1; other < slices; other++)
        count += counts[other][column], sum += sums[other][column];
    routing.counts[sequence * routing.experts + expert] = count;
    op.score_sums[sequence * routing.experts + expert] = sum;
}

extern "C" void launch_balance_tally(cudaStream_t stream, const BalanceTerms *op) {
    constexpr int64_t FEWEST_TERMS = 4;
    const int64_t blocks = op->routing.sequences * divide_up(op->routing.experts, TALLIED_EXPERTS);
    const int64_t slices = divide_up(op->routing.seq_len, FEWEST_TERMS);
    LAUNCH(balance_tally, grid_for(blocks), block_for(slices * TALLIED_EXPERTS, MAX_BLOCK), 0,
           stream, *op);
}

static __global__ void balance_add(BalanceTerms op) {
    const Routing &routing = op.routing;
    double terms = 0;
    FOR_EACH_ITEM(i, routing.counts ? routing.sequences * routing.experts : 0) {
        terms += routing_balance_factor(&routing, i / routing.experts) * routing.counts[i] *
                 op.score_sums[i];
    }
    terms = block_sum(terms);
    if (threadIdx.x == 0)
        op.totals[0] += terms;
    FOR_EACH_ITEM(expert, routing.experts) {
        op.totals[1 + expert] += op.sizes[expert];
    }
}

extern "C" void launch_balance_add(cudaStream_t stream, const BalanceTerms *op) {
    const int64_t items = op->routing.sequences * op->routing.experts;
    LAUNCH(balance_add, 1, block_for(items, FLAT_BLOCK), 0, stream, *op);
}
