/* Stands in for kernels/cuda/attention/cudnn_attention.cpp when TESSERA_SIM_CUDNN=on, so that the
 * code which chooses, cuts up and checks cuDNN's attention runs. It computes from the sizes,
 * strides, offsets and addresses alone, as a graph would. It says nothing about cuDNN itself. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/attention/cudnn_attention.h"
#include "tests/sim/core/call.h"
#include "tests/sim/core/counters.h"
#include "tests/sim/core/memory.h"
#include "tests/sim/core/poison.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/core/streams.h"

struct Cudnn {
    CudnnTarget target;
};

struct CudnnPlan {
    cudaStream_t stream;
    AttentionPass pass;
    TensorLayout layouts[TENSOR_COUNT];
    int64_t workspace_bytes;
    AttentionShape shape;
    bool ragged, has_offsets[TENSOR_COUNT];
    bool destroyed; /* it is then kept, so that work which still runs it is caught */
    CudnnPlan *next;
};

static CudnnPlan *plans;

typedef struct {
    CudnnPlan plan;
    const CudnnPlan *original;
    void *addresses[TENSOR_COUNT], *workspace;
    CudnnRandom random;
    const int32_t *lengths; /* these two of a ragged plan */
    const int64_t *offsets[TENSOR_COUNT];
    bool corrupt, forgets_documents;
} Execution;

/* A query; with `head` a key head, a key. */
typedef struct {
    int64_t sequence, head, position;
} Row;

static void *row_at(const Execution *execution, AttentionTensor tensor, Row row) {
    const TensorLayout *layout = &execution->plan.layouts[tensor];
    const int64_t first = execution->offsets[tensor] ? execution->offsets[tensor][row.sequence]
                                                     : row.sequence * layout->strides[0];
    return dtype_at(layout->dtype, execution->addresses[tensor],
                    first + row.head * layout->strides[1] + row.position * layout->strides[2]);
}

static int64_t length_of(const Execution *execution, int64_t sequence) {
    return execution->plan.ragged ? execution->lengths[sequence] : execution->plan.shape.seq_len;
}

static double dot(DType dtype, const void *a, const void *b, int64_t size) {
    double sum = 0;
    for (int64_t i = 0; i < size; i++)
        sum += (double)dtype_get(dtype, a, i) * dtype_get(dtype, b, i);
    return sum;
}

static void add_scaled(DType dtype, float *sum, double factor, const void *row, int64_t size) {
    for (int64_t i = 0; i < size; i++)
        sum[i] += (float)factor * dtype_get(dtype, row, i);
}

/* Of the scores. It computes in double, so for the usual scale it takes the exact root. */
static double divisor_of(const Execution *execution) {
    const AttentionShape *shape = &execution->plan.shape;
    return shape->scale == attention_scale(shape->head_size) ? sqrt((double)shape->head_size)
                                                             : 1 / shape->scale;
}

static double score(const Execution *execution, Row query, Row key, int64_t size) {
    const double cap = execution->plan.shape.soft_cap;
    const double scaled = dot(execution->plan.shape.dtype, row_at(execution, TENSOR_Q, query),
                              row_at(execution, TENSOR_K, key), size) /
                          divisor_of(execution);
    return cap > 0 ? cap * tanh(scaled / cap) : scaled;
}

static double cap_slope(const Execution *execution, double capped) {
    const double cap = execution->plan.shape.soft_cap;
    return cap > 0 ? 1 - capped / cap * capped / cap : 1;
}

static int64_t value_size_of(const Execution *execution) {
    return execution->plan.layouts[TENSOR_V].sizes[3];
}

static bool sees(const Execution *execution, Row query, Row key) {
    const TensorLayout *layout = &execution->plan.layouts[TENSOR_ENDS];
    const int32_t *ends = execution->addresses[TENSOR_ENDS];
    return !pass_takes(&execution->plan.shape, PASS_FORWARD, TENSOR_ENDS) ||
           execution->forgets_documents ||
           query.position <
               ends[key.sequence * layout->strides[0] + key.position * layout->strides[3]];
}

static int64_t first_key(const Execution *execution, Row query) {
    int64_t window = execution->plan.shape.window;
    Row key = {query.sequence, 0, window > 0 ? max64(query.position - window + 1, 0) : 0};
    while (key.position < query.position && !sees(execution, query, key))
        key.position++;
    return key.position;
}

static int64_t keys_end(const Execution *execution, Row query) {
    return execution->plan.shape.mask == ATTENTION_CAUSAL ? query.position + 1
                                                          : length_of(execution, query.sequence);
}

/* Like cuDNN's, the masks follow from the seed, the offset and the place within the piece. */
static double dropout_factor(const Execution *execution, Row query, Row key) {
    const int64_t *sizes = execution->plan.layouts[TENSOR_Q].sizes;
    const double rate = execution->plan.shape.dropout;
    if (rate == 0)
        return 1;
    int64_t row = (query.sequence * sizes[1] + query.head) * sizes[2] + query.position;
    int64_t place = *execution->random.offset + row * sizes[2] + key.position;
    return random_uniform((uint64_t)*execution->random.seed, (uint64_t)place) < rate
               ? 0
               : 1 / (1 - rate);
}

static void forward(const Execution *execution, Row query, Row key, int64_t size) {
    const DType dtype = execution->plan.shape.dtype;
    const int64_t value_size = value_size_of(execution);
    double total = 0;
    for (key.position = first_key(execution, query); key.position < keys_end(execution, query);
         key.position++)
        total += exp(score(execution, query, key, size));
    float out[ATTENTION_MAX_HEAD_SIZE] = {0};
    for (key.position = first_key(execution, query); key.position < keys_end(execution, query);
         key.position++)
        add_scaled(dtype, out,
                   dropout_factor(execution, query, key) * exp(score(execution, query, key, size)) /
                       total,
                   row_at(execution, TENSOR_V, key), value_size);
    if (execution->corrupt)
        out[value_size - 1] = (float)sim_fault_spoil(out[value_size - 1]);
    dtype_from_floats(dtype, row_at(execution, TENSOR_OUT, query), out, value_size);
    *(float *)row_at(execution, TENSOR_LOG_SUM_EXP, query) = (float)log(total);
}

/* Adds to `sums`, [positions, size + value size]: the gradients of this head's keys and values. */
static void backward(const Execution *execution, Row query, Row key, int64_t size, float *sums) {
    const DType dtype = execution->plan.shape.dtype;
    const int64_t value_size = value_size_of(execution);
    const void *d_out = row_at(execution, TENSOR_D_OUT, query);
    const double delta = dot(dtype, d_out, row_at(execution, TENSOR_OUT, query), value_size);
    const float log_sum_exp = *(float *)row_at(execution, TENSOR_LOG_SUM_EXP, query);
    float d_query[ATTENTION_MAX_HEAD_SIZE] = {0};
    sums += first_key(execution, query) * (size + value_size);
    for (key.position = first_key(execution, query); key.position < keys_end(execution, query);
         key.position++, sums += size + value_size) {
        double kept = dropout_factor(execution, query, key);
        double capped = score(execution, query, key, size), p = exp(capped - log_sum_exp);
        double d_score =
            p * (kept * dot(dtype, d_out, row_at(execution, TENSOR_V, key), value_size) - delta) *
            cap_slope(execution, capped) / divisor_of(execution);
        add_scaled(dtype, d_query, d_score, row_at(execution, TENSOR_K, key), size);
        add_scaled(dtype, sums, d_score, row_at(execution, TENSOR_Q, query), size);
        add_scaled(dtype, sums + size, kept * p, d_out, value_size);
    }
    if (execution->corrupt)
        d_query[size - 1] = (float)sim_fault_spoil(d_query[size - 1]);
    dtype_from_floats(dtype, row_at(execution, TENSOR_D_Q, query), d_query, size);
}

static void run_key_head(const Execution *execution, Row key) {
    const int64_t *sizes = execution->plan.layouts[TENSOR_Q].sizes, size = sizes[3];
    const int64_t group = sizes[1] / execution->plan.layouts[TENSOR_K].sizes[1];
    const DType dtype = execution->plan.shape.dtype;
    const bool is_forward = execution->plan.pass == PASS_FORWARD;
    const int64_t width = size + value_size_of(execution);
    const int64_t length = length_of(execution, key.sequence);
    float *sums = NEW(float, length *width);
    for (int64_t i = 0; i < group * length; i++) {
        Row query = {key.sequence, key.head * group + i / length, i % length};
        sim_counters.cudnn_scores += keys_end(execution, query) -
                                     attention_first_key(&execution->plan.shape, query.position);
        if (is_forward)
            forward(execution, query, key, size);
        else
            backward(execution, query, key, size, sums);
    }
    for (key.position = 0; key.position < length && !is_forward; key.position++) {
        const float *row = sums + key.position * width;
        dtype_from_floats(dtype, row_at(execution, TENSOR_D_K, key), row, size);
        dtype_from_floats(dtype, row_at(execution, TENSOR_D_V, key), row + size, width - size);
    }
    free(sums);
}

static void require_tensor(const TensorLayout *layout, const void *address) {
    int64_t last = 0;
    for (int i = 0; i < 4; i++)
        last += (layout->sizes[i] - 1) * layout->strides[i];
    sim_memory_require_device("cuDNN", "a tensor", address, (last + 1) * dtype_size(layout->dtype));
    if ((uintptr_t)address % CUDNN_ALIGNMENT != 0 || layout->strides[3] != 1)
        sim_fatal("cuDNN: a tensor is misaligned, or its rows are not dense");
}

/* Ragged sequences lie in order within the tokens that the plan was bounded to. Some engines never
 * read the offsets, and take the sequences to have no gaps between them. */
static void check_ragged(const Execution *execution) {
    const CudnnPlan *plan = &execution->plan;
    const int64_t slots = plan->layouts[TENSOR_Q].sizes[0];
    int64_t token = 0;
    for (int64_t slot = 0; slot <= slots; slot++) {
        for (int tensor = 0; tensor < TENSOR_COUNT; tensor++)
            if (execution->offsets[tensor] &&
                execution->offsets[tensor][slot] != token * plan->layouts[tensor].strides[2])
                sim_fatal("cuDNN: a ragged offset is not the sum of the lengths before it");
        const int64_t length = slot < slots ? execution->lengths[slot] : 0;
        token += length;
        if (length < 0 || length > split_sequence_length(&plan->shape) ||
            token > plan->shape.batch * plan->shape.seq_len)
            sim_fatal("cuDNN: ragged lengths pass the plan's bounds");
        if (slot > 0 && length > 0 && execution->lengths[slot - 1] == 0)
            sim_fatal("cuDNN: a ragged sequence after an empty one is not modelled");
    }
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++) {
        TensorLayout layout = plan->layouts[tensor];
        layout.sizes[0] = 1, layout.sizes[2] = token;
        if (execution->offsets[tensor])
            require_tensor(&layout, execution->addresses[tensor]);
    }
}

static bool run_execution(void *payload) {
    const Execution *execution = payload;
    const int64_t *sizes = execution->plan.layouts[TENSOR_K].sizes;
    if (execution->original->destroyed)
        sim_fatal("cuDNN: queued work or a graph runs a plan that has been destroyed");
    sim_poison(execution->workspace, execution->plan.workspace_bytes);
    if (execution->plan.ragged)
        check_ragged(execution);
    for (int64_t i = 0; i < sizes[0] * sizes[1]; i++)
        run_key_head(execution, (Row){i / sizes[1], i % sizes[1], 0});
    return true;
}

int cudnn_version(void) {
    return sim_settings.cudnn ? sim_settings.cudnn_version : 0;
}

Status cudnn_open(const CudnnTarget *target, Cudnn **cudnn) {
    SIM_ENTER();
    if (!sim_settings.cudnn)
        return fail(ERROR_INPUT, "the simulator has no cuDNN");
    *cudnn = NEW(Cudnn, 1);
    (*cudnn)->target = *target;
    return OK;
}

const CudnnTarget *cudnn_target(const Cudnn *cudnn) {
    return &cudnn->target;
}

void cudnn_close(Cudnn *cudnn) {
    free(cudnn);
}

/* What cuDNN 9.19's engines ask for, but for a few hundred bytes. */
static int64_t workspace_of(const AttentionShape *piece, AttentionPass pass, bool deterministic) {
    const int sm = sim_settings.sm_version;
    const int64_t rows = piece->batch * piece->heads * piece->seq_len, size = piece->head_size;
    const int64_t length = round_up(piece->seq_len, 128);
    const int64_t masks = sm == 100 && piece->dropout > 0 ? length / 8 : 0;
    const int64_t shares = piece->heads > piece->kv_heads ? 4 * size : 0;
    if (pass == PASS_FORWARD)
        return rows * masks + 256;
    if (deterministic)
        return rows *
               (4 + shares +
                (sm == 100 && !piece->has_documents && piece->soft_cap == 0 ? shares : 2 * length));
    return rows * (4 + shares + masks + (sm == 90 || sm == 100 ? 4 : 8) * size);
}

/* Only some engines bound their sums by the tokens. All else is kept for every slot in full. */
static int64_t ragged_workspace_of(const AttentionSplit *split, AttentionPass pass,
                                   bool deterministic) {
    const int sm = sim_settings.sm_version;
    const AttentionShape *piece = &split->piece;
    AttentionShape slots = *piece;
    slots.batch *= split->slots;
    slots.seq_len = split_sequence_length(piece);
    const bool bounded = (sm == 90 || sm == 100) && !deterministic && piece->head_size % 16 == 0 &&
                         piece->value_size % 16 == 0;
    if (pass == PASS_FORWARD || !bounded)
        return workspace_of(&slots, pass, deterministic);
    const int64_t group = piece->heads / piece->kv_heads;
    int64_t floats = piece->heads + split_layout(split, TENSOR_D_Q).strides[2];
    for (AttentionTensor tensor = TENSOR_D_K; tensor <= TENSOR_D_V && group > 1; tensor++)
        floats += group * split_layout(split, tensor).strides[2];
    return 4 * ragged_token_bound(piece) * floats + workspace_of(&slots, PASS_FORWARD, false);
}

static Status check_ragged_support(const AttentionSplit *split, AttentionPass pass,
                                   bool deterministic) {
    const int sm = sim_settings.sm_version;
    if (sm < 90 && cudnn_version() < 91801)
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: ragged offsets need Hopper");
    if (pass == PASS_BACKWARD && deterministic && sm != 90)
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: deterministic and ragged");
    if (pass == PASS_BACKWARD && (sm < 90 || sm >= 120) && split_offsets(split, TENSOR_LOG_SUM_EXP))
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: a ragged log-sum-exp");
    return OK;
}

/* A planted refusal has the form of one from cuDNN's heuristics, and the others the frontend's. */
static Status check_support(const AttentionShape *piece, AttentionPass pass, bool deterministic) {
    const int sm = sim_settings.sm_version;
    if (sim_fault_failure("cudnn_plan_create", 1))
        return fail(ERROR_DEVICE,
                    "cuDNN refuses the shape: No valid engine configs for ____\n{\"engineId\":7}\n"
                    "Warning: CUDNN_STATUS_NOT_SUPPORTED; Reason: it was planted at: planted()\n"
                    "Warning: CUDNN_STATUS_NOT_SUPPORTED; Reason: finalize_internal()\n");
    const int64_t widest = max64(piece->head_size, piece->value_size);
    const bool latent = piece->head_size == 192 && piece->value_size == 128 &&
                        !(deterministic && piece->has_documents);
    if (pass == PASS_BACKWARD && widest > 128 && sm != 90 && !(latent && sm == 100))
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: hidden_dim is over 128");
    if (pass == PASS_BACKWARD && widest > 256)
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: hidden_dim is over 256");
    if (pass == PASS_BACKWARD && deterministic && piece->dropout > 0 && sm == 100)
        return fail(ERROR_DEVICE, "cuDNN refuses the shape: deterministic dropout on Blackwell");
    return OK;
}

Status cudnn_plan_create(Cudnn *cudnn, const AttentionSplit *split, AttentionPass pass,
                         bool deterministic, CudnnPlan **plan, int64_t *workspace_bytes) {
    SIM_ENTER();
    const AttentionShape *piece = &split->piece;
    TRY(check_support(piece, pass, deterministic));
    const bool ragged = split->slots > 0;
    if (ragged)
        TRY(check_ragged_support(split, pass, deterministic));
    sim_counters.cudnn_plans++;
    *workspace_bytes = ragged ? ragged_workspace_of(split, pass, deterministic)
                              : workspace_of(piece, pass, deterministic);
    *plan = NEW(CudnnPlan, 1);
    **plan = (CudnnPlan){.stream = cudnn->target.stream,
                         .pass = pass,
                         .workspace_bytes = *workspace_bytes,
                         .shape = *piece,
                         .ragged = ragged,
                         .next = plans};
    (*plan)->shape.dropout = cudnn_dropout_rate(sim_settings.sm_version, piece->dropout);
    plans = *plan;
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++) {
        (*plan)->layouts[tensor] = split_layout(split, (AttentionTensor)tensor);
        (*plan)->has_offsets[tensor] = split_offsets(split, tensor);
    }
    return OK;
}

void cudnn_plan_destroy(CudnnPlan *plan) {
    if (plan)
        plan->destroyed = true;
}

static void require_integers(DType width, int64_t count, const void *address) {
    require_tensor(&(TensorLayout){width, {count, 1, 1, 1}, {1, 1, 1, 1}}, address);
}

/* Returns the tensor's bytes. Ragged sequences reach as far as the bound on their tokens, but a row
 * of examples may be shorter, which shows only when it runs. */
static int64_t bind_tensor(Execution *execution, AttentionTensor tensor, void *address,
                           const int64_t *offsets) {
    TensorLayout layout = execution->plan.layouts[tensor];
    if (execution->plan.has_offsets[tensor]) {
        require_integers(DTYPE_F64, layout.sizes[0] + 1, offsets);
        execution->offsets[tensor] = offsets;
        layout.sizes[0] = execution->plan.shape.batch;
        layout.sizes[2] = execution->plan.shape.seq_len;
    }
    if (!execution->plan.shape.most_documents || !execution->offsets[tensor])
        require_tensor(&layout, address);
    execution->addresses[tensor] = address;
    const int64_t *sizes = layout.sizes;
    return sizes[0] * sizes[1] * sizes[2] * sizes[3] * dtype_size(layout.dtype);
}

Status cudnn_plan_run(CudnnPlan *plan, void *const addresses[TENSOR_COUNT], CudnnRandom random,
                      const RaggedScratch *ragged, void *workspace) {
    SIM_ENTER();
    if (plan->shape.dropout > 0) {
        require_integers(DTYPE_F64, 1, random.seed);
        require_integers(DTYPE_F64, 1, random.offset);
    }
    if (plan->ragged)
        require_integers(DTYPE_F32, plan->layouts[TENSOR_Q].sizes[0], ragged->lengths);
    sim_memory_require_device("cuDNN", "the workspace", workspace, plan->workspace_bytes);
    SimStream *stream = sim_stream_find(plan->stream);
    Execution *execution = sim_stream_add(stream, run_execution, sizeof *execution);
    *execution = (Execution){.plan = *plan,
                             .original = plan,
                             .workspace = workspace,
                             .random = random,
                             .lengths = ragged->lengths,
                             .corrupt = sim_fault_corrupts(__func__),
                             .forgets_documents = sim_fault_corrupts("cudnn_documents")};
    int64_t bytes = 0;
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++)
        if (pass_takes(&plan->shape, plan->pass, tensor))
            bytes += bind_tensor(execution, tensor, addresses[tensor], ragged->offsets[tensor]);
    sim_stream_label(stream, (SimLabel){SIM_WORK_COMPUTES, "cuDNN", bytes});
    sim_streams_advance();
    return OK;
}
