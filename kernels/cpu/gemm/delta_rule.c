/* The gated delta rule, a chunk at a time, in the letters of operations/delta.h. A task is one key
 * head of one sequence with its value heads, which share KKᵀ and QKᵀ and add up dQ and dK. */
#include <omp.h>

#include "kernels/cpu/gemm/declarations.h"
#include "kernels/cpu/gemm/small_matrix.h"

/* A decay below this counts as 0, which keeps slow subnormal numbers out of the matmuls. */
#define NEGLIGIBLE 0x1p-48f

typedef struct {
    const DeltaRule *op;
    int64_t sequence, key_head, group;
    int64_t key_pitch, value_pitch;
    MatrixRoom room;
    float *states, *kept; /* by value head of the group; the second by chunk first */

    /* Of the chunk at `first`. Its matrices have a row for each of its tokens. */
    int64_t first, count;
    Matrix q, k, d_q, d_k, spare_keys;
    Matrix qk, kk, d_qk, d_kk, decay, inverse, p, d_p, d_a;
    Matrix u, o, v, spare_values;
    float q_factors[DELTA_CHUNK], k_factors[DELTA_CHUNK]; /* that brought them to length */

    /* Of one value head in it. */
    int64_t head;
    DeltaGates gates[DELTA_CHUNK];
    float beta[DELTA_CHUNK], in[DELTA_CHUNK], gamma;
    const float *out;
} Task;

enum { KEY_MATRICES = 5, SQUARES = 9, VALUE_MATRICES = 4, SQUARE = DELTA_CHUNK * DELTA_CHUNK };

static Task task_sizes(const DeltaShape *shape) {
    return (Task){.group = shape->value_heads / shape->key_heads,
                  .key_pitch = round_up(shape->key_size, MATRIX_GRANULE),
                  .value_pitch = round_up(shape->value_size, MATRIX_GRANULE)};
}

static int64_t state_floats(const Task *t) {
    return t->key_pitch * t->value_pitch;
}

static int64_t room_floats(const Task *t) {
    return max64(t->key_pitch, DELTA_CHUNK) * max64(t->value_pitch, DELTA_CHUNK);
}

static int64_t chunk_floats(const Task *t) {
    return DELTA_CHUNK * (KEY_MATRICES * t->key_pitch + VALUE_MATRICES * t->value_pitch) +
           SQUARES * SQUARE;
}

/* What a backward pass keeps of a head's chunk on its way forward. */
typedef struct {
    Matrix state, inverse, u;
} Kept;

static int64_t kept_floats(const Task *t) {
    return state_floats(t) + SQUARE + DELTA_CHUNK * t->value_pitch;
}

static int64_t task_floats(const DeltaShape *shape, bool backward) {
    const Task t = task_sizes(shape);
    const int64_t chunks = backward ? divide_up(shape->seq_len, DELTA_CHUNK) : 0;
    return chunk_floats(&t) + 2 * room_floats(&t) +
           t.group * (state_floats(&t) + chunks * kept_floats(&t));
}

/* Of a sequence's value head, on their way to d_a_log and d_dt_bias. The scratch starts with them.
 */
typedef struct {
    float a_log, dt_bias;
} HeadSums;

static int64_t sums_bytes(const DeltaShape *shape) {
    return round_up(shape->batch * shape->value_heads * (int64_t)sizeof(HeadSums), CACHE_LINE);
}

static int64_t workers(const DeltaShape *shape, int threads) {
    return min64(threads, shape->batch * shape->key_heads);
}

int64_t VARIANT(delta_scratch_bytes)(const DeltaShape *shape, bool backward, int threads) {
    return sums_bytes(shape) +
           workers(shape, threads) * task_floats(shape, backward) * (int64_t)sizeof(float);
}

static Matrix take(float **from, int64_t rows, int64_t columns) {
    *from += DELTA_CHUNK * columns;
    return (Matrix){*from - DELTA_CHUNK * columns, rows, columns, false};
}

static Matrix state_at(const Task *t, float *data) {
    return (Matrix){data, t->key_pitch, t->value_pitch, false};
}

/* The running state of a value head of the group, or its gradient. */
static Matrix state_of(const Task *t, int64_t member) {
    return state_at(t, t->states + member * state_floats(t));
}

static Kept kept_of(const Task *t, int64_t member) {
    float *start = t->kept + (t->first / DELTA_CHUNK * t->group + member) * kept_floats(t);
    float *rest = start + state_floats(t);
    return (Kept){state_at(t, start),
                  {rest, t->u.rows, DELTA_CHUNK, false},
                  {rest + SQUARE, t->u.rows, t->value_pitch, false}};
}

/* The chunk's rows of a [batch · seq_len, width] array. */
static View chunk_view(const Task *t, const void *data, int64_t width, int64_t column,
                       int64_t columns) {
    const DeltaShape *shape = &t->op->shape;
    const int64_t at = (t->sequence * shape->seq_len + t->first) * width + column;
    return (View){shape->dtype, dtype_at(shape->dtype, data, at), width, t->count, columns, false};
}

static View query_view(const Task *t, const void *qkv, bool keys) {
    const DeltaShape *shape = &t->op->shape;
    return chunk_view(t, qkv, delta_channels(shape),
                      (keys * shape->key_heads + t->key_head) * shape->key_size, shape->key_size);
}

static View value_view(const Task *t, const void *qkv) {
    const DeltaShape *shape = &t->op->shape;
    return chunk_view(t, qkv, delta_channels(shape),
                      2 * shape->key_heads * shape->key_size + t->head * shape->value_size,
                      shape->value_size);
}

static View out_view(const Task *t, const void *out) {
    const DeltaShape *shape = &t->op->shape;
    return chunk_view(t, out, shape->value_heads * shape->value_size, t->head * shape->value_size,
                      shape->value_size);
}

static void multiply(const Task *t, Matrix c, Matrix a, Matrix b) {
    matrix_product(t->room, c, a, b, false);
}

static void multiply_add(const Task *t, Matrix c, Matrix a, Matrix b) {
    matrix_product(t->room, c, a, b, true);
}

static float query_length(const Task *t) {
    return 1 / sqrtf((float)t->op->shape.key_size);
}

static void read_at_length(Matrix m, View from, float length, float *factors) {
    matrix_read(m, from);
    for (int64_t i = 0; i < m.rows; i++)
        factors[i] = length / sqrtf(rows_dot(m, m, i) + DELTA_EPSILON);
    matrix_scale_rows(m, m, factors);
}

static void open_chunk(Task *t, int64_t first, bool with_queries) {
    t->first = first;
    t->count = min64(DELTA_CHUNK, t->op->shape.seq_len - first);
    Matrix *keys[KEY_MATRICES] = {&t->q, &t->k, &t->d_q, &t->d_k, &t->spare_keys};
    Matrix *squares[SQUARES] = {&t->qk,      &t->kk, &t->d_qk, &t->d_kk, &t->decay,
                                &t->inverse, &t->p,  &t->d_p,  &t->d_a};
    Matrix *values[VALUE_MATRICES] = {&t->u, &t->o, &t->v, &t->spare_values};
    const int64_t rows = round_up(t->count, 2);
    float *next = t->room.b + room_floats(t);
    for (int i = 0; i < KEY_MATRICES; i++)
        *keys[i] = take(&next, rows, t->key_pitch);
    for (int i = 0; i < SQUARES; i++)
        *squares[i] = take(&next, rows, DELTA_CHUNK);
    for (int i = 0; i < VALUE_MATRICES; i++)
        *values[i] = take(&next, rows, t->value_pitch);

    read_at_length(t->k, query_view(t, t->op->qkv, true), 1, t->k_factors);
    multiply(t, t->kk, t->k, transposed(t->k));
    if (!with_queries)
        return;
    read_at_length(t->q, query_view(t, t->op->qkv, false), query_length(t), t->q_factors);
    multiply(t, t->qk, t->q, transposed(t->k));
}

/* The gates and the decays. */
static void open_head(Task *t, int64_t member) {
    t->head = t->key_head * t->group + member;
    t->gamma = 1;
    for (int64_t i = 0; i < t->decay.rows; i++) {
        const DeltaGates gates = delta_gates(t->op, t->sequence, t->first + i, t->head);
        const float alpha = gates.alpha < NEGLIGIBLE ? 0 : gates.alpha;
        t->gates[i] = gates;
        t->beta[i] = gates.beta;
        t->in[i] = t->gamma = t->gamma * alpha < NEGLIGIBLE ? 0 : t->gamma * alpha;
        float *row = matrix_row(t->decay, i);
        for (int j = 0; j < DELTA_CHUNK; j += LANES) {
            Floats decay = i ? load(row - DELTA_CHUNK + j) * alpha : splat(0);
            decay = choose(decay < NEGLIGIBLE, splat(0), decay);
            store(row + j, choose(lane_numbers() + j == (int32_t)i, splat(1), decay));
        }
        t->out = row;
    }
}

/* (I + A)⁻¹, by forward substitution. It has D as a factor, so it is 0 where D is. */
static void invert(const Task *t, Matrix inverse) {
    enum { VECTORS = DELTA_CHUNK / LANES };
    for (int64_t i = 0; i < inverse.rows; i++) {
        const float *decay = matrix_row(t->decay, i), *kk = matrix_row(t->kk, i);
        Floats sums[VECTORS];
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            sums[v] = choose(lane_numbers() + v * LANES == (int32_t)i, splat(1), splat(0));
        for (int64_t j = 0; j < i; j++) {
            const float a = t->beta[i] * kk[j] * decay[j];
            UNROLL
            for (int v = 0; v < VECTORS; v++)
                sums[v] -= a * load(matrix_row(inverse, j) + v * LANES);
        }
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            store(matrix_row(inverse, i) + v * LANES,
                  choose(load(decay + v * LANES) == 0, splat(0), sums[v]));
    }
}

static void find_updates(const Task *t, Matrix state, Matrix inverse, Matrix u) {
    const Matrix y = t->spare_values;
    matrix_read(t->v, value_view(t, t->op->qkv));
    multiply(t, y, t->k, state);
    for (int64_t i = 0; i < y.rows; i++) {
        const float beta = t->beta[i], in = t->in[i];
        for (int64_t j = i * y.columns; j < (i + 1) * y.columns; j += LANES)
            store(y.data + j, beta * (load(t->v.data + j) - in * load(y.data + j)));
    }
    invert(t, inverse);
    multiply(t, u, inverse, y);
}

static void advance(const Task *t, Matrix state, Matrix u) {
    matrix_scale_rows(t->spare_values, u, t->out);
    matrix_scale(state, state, t->gamma);
    multiply_add(t, state, transposed(t->k), t->spare_values);
}

static void find_p(const Task *t) {
    for (int64_t i = 0; i < t->p.rows * DELTA_CHUNK; i += LANES)
        store(t->p.data + i, load(t->qk.data + i) * load(t->decay.data + i));
}

static View carried_state(const Task *t, int64_t member) {
    const DeltaShape *shape = &t->op->shape;
    const int64_t at = (t->key_head * t->group + member) * shape->key_size * shape->value_size;
    return (View){DTYPE_F32,       t->op->state + at, shape->value_size,
                  shape->key_size, shape->value_size, false};
}

static void clear_states(const Task *t) {
    for (int64_t member = 0; member < t->group; member++)
        matrix_clear(state_of(t, member));
}

static void run_forward(Task *t) {
    clear_states(t);
    for (int64_t member = 0; t->op->state && member < t->group; member++)
        matrix_read(state_of(t, member), carried_state(t, member));
    for (int64_t first = 0; first < t->op->shape.seq_len; first += DELTA_CHUNK) {
        open_chunk(t, first, true);
        for (int64_t member = 0; member < t->group; member++) {
            const Matrix state = state_of(t, member);
            open_head(t, member);
            find_updates(t, state, t->inverse, t->u);
            find_p(t);
            multiply(t, t->o, t->q, state);
            matrix_scale_rows(t->o, t->o, t->in);
            multiply_add(t, t->o, t->p, t->u);
            matrix_write(t->o, out_view(t, t->op->out));
            advance(t, state, t->u);
        }
    }
    for (int64_t member = 0; t->op->state && member < t->group; member++)
        matrix_write(state_of(t, member), carried_state(t, member));
}

static void keep_states(Task *t) {
    clear_states(t);
    for (int64_t first = 0; first < t->op->shape.seq_len; first += DELTA_CHUNK) {
        open_chunk(t, first, false);
        for (int64_t member = 0; member < t->group; member++) {
            const Matrix state = state_of(t, member);
            const Kept kept = kept_of(t, member);
            open_head(t, member);
            matrix_scale(kept.state, state, 1);
            find_updates(t, state, kept.inverse, kept.u);
            advance(t, state, kept.u);
        }
    }
}

static void write_gate(const Task *t, void *gates, int64_t i, float value) {
    const int64_t token = t->sequence * t->op->shape.seq_len + t->first + i;
    store_one(t->op->shape.dtype, gates, token * t->op->gate_stride + t->head, value);
}

/* From dO in t->o, and dV in t->v, into d_qk and d_kk. Adds D's part to each d_log_alpha. */
static void differentiate_squares(const Task *t, Matrix u, float *d_log_alpha) {
    multiply(t, t->d_p, t->o, transposed(u));
    multiply(t, t->d_a, t->v, transposed(u));
    Floats below[DELTA_CHUNK / LANES] = {0}; /* D ∘ dD, summed over the rows from i on */
    for (int64_t i = u.rows - 1; i >= 0; i--) {
        Floats spanning = {0};
        for (int j = 0; j <= i; j += LANES) {
            const int64_t at = i * DELTA_CHUNK + j;
            const Ints earlier = lane_numbers() + j < (int32_t)i;
            Floats decay = load(t->decay.data + at), d_qk = load(t->d_p.data + at) * decay;
            Floats d_kk = choose(earlier, -load(t->d_a.data + at) * decay, splat(0));
            store(t->d_qk.data + at, load(t->d_qk.data + at) + d_qk);
            store(t->d_kk.data + at, load(t->d_kk.data + at) + d_kk);
            below[j / LANES] += d_qk * load(t->qk.data + at) + d_kk * load(t->kk.data + at);
            spanning += choose(earlier, below[j / LANES], splat(0));
        }
        d_log_alpha[i] += lane_sum(spanning);
    }
}

/* Adds x·Sᵀ, where a decay has scaled x's rows, to the gradient of Q or K, and to `parts` each of
 * those decays times its gradient. */
static void add_through_state(const Task *t, Matrix x, Matrix state, Matrix of, Matrix gradient,
                              float *parts) {
    multiply(t, t->spare_keys, x, transposed(state));
    matrix_add(gradient, t->spare_keys);
    for (int64_t i = 0; i < x.rows; i++)
        parts[i] += rows_dot(t->spare_keys, of, i);
}

static void differentiate_head(const Task *t, Kept kept, Matrix d_state, HeadSums *sums) {
    const Matrix d_o = t->o, d_v = t->v, d_u = t->spare_values;
    matrix_read(d_o, out_view(t, t->op->d_out));
    find_p(t);
    multiply(t, d_u, t->k, d_state);
    matrix_scale_rows(d_u, d_u, t->out);
    multiply_add(t, d_u, transposed(t->p), d_o);
    multiply(t, d_v, transposed(kept.inverse), d_u);
    for (int64_t i = 0; i < t->count; i++)
        write_gate(t, t->op->d_b, i, (1 - t->beta[i]) * rows_dot(d_v, kept.u, i));
    matrix_scale_rows(d_v, d_v, t->beta);
    matrix_write(d_v, value_view(t, t->op->d_qkv));

    float d_log_alpha[DELTA_CHUNK] = {0}, of_in[DELTA_CHUNK] = {0}, of_out[DELTA_CHUNK] = {0};
    differentiate_squares(t, kept.u, d_log_alpha);
    matrix_scale_rows(d_o, d_o, t->in);
    matrix_scale_rows(d_v, d_v, t->in);
    matrix_scale(d_v, d_v, -1);
    matrix_scale_rows(kept.u, kept.u, t->out);
    add_through_state(t, d_o, kept.state, t->q, t->d_q, of_in);
    add_through_state(t, d_v, kept.state, t->k, t->d_k, of_in);
    add_through_state(t, kept.u, d_state, t->k, t->d_k, of_out);
    float later = t->gamma * dot(kept.state.data, d_state.data, state_floats(t)), earlier = 0;
    for (int64_t i = t->count - 1; i >= 0; i--)
        d_log_alpha[i] += later += of_in[i];
    for (int64_t i = 0; i < t->count; earlier += of_out[i++]) {
        const float total = d_log_alpha[i] + earlier, d_a = total * t->gates[i].slope;
        write_gate(t, t->op->d_a, i, d_a);
        sums->a_log += total * t->gates[i].log_alpha;
        sums->dt_bias += d_a;
    }

    matrix_scale(d_state, d_state, t->gamma);
    multiply_add(t, d_state, transposed(t->q), d_o);
    multiply_add(t, d_state, transposed(t->k), d_v);
}

/* The backward pass of read_at_length(). */
static void write_through_length(Matrix m, Matrix d, float length, const float *factors, View to) {
    for (int64_t i = 0; i < m.rows; i++) {
        const float along = rows_dot(m, d, i) / (length * length), factor = factors[i];
        for (int64_t j = i * m.columns; j < (i + 1) * m.columns; j += LANES)
            store(d.data + j, factor * (load(d.data + j) - along * load(m.data + j)));
    }
    matrix_write(d, to);
}

static void run_backward(Task *t, HeadSums *sums /* [group] */) {
    const DeltaRule *op = t->op;
    keep_states(t);
    clear_states(t);
    memset(sums, 0, (size_t)t->group * sizeof *sums);
    for (int64_t first = t->first; first >= 0; first -= DELTA_CHUNK) {
        open_chunk(t, first, true);
        matrix_clear(t->d_q);
        matrix_clear(t->d_k);
        matrix_clear(t->d_qk);
        matrix_clear(t->d_kk);
        for (int64_t member = 0; member < t->group; member++) {
            open_head(t, member);
            differentiate_head(t, kept_of(t, member), state_of(t, member), &sums[member]);
        }
        multiply_add(t, t->d_q, t->d_qk, t->k);
        multiply_add(t, t->d_k, transposed(t->d_qk), t->q);
        multiply_add(t, t->d_k, t->d_kk, t->k);
        multiply_add(t, t->d_k, transposed(t->d_kk), t->k);
        write_through_length(t->q, t->d_q, query_length(t), t->q_factors,
                             query_view(t, op->d_qkv, false));
        write_through_length(t->k, t->d_k, 1, t->k_factors, query_view(t, op->d_qkv, true));
    }
}

static void run_tasks(const DeltaRule *op, void *scratch, bool backward) {
    const DeltaShape *shape = &op->shape;
    float *floats = (float *)((char *)scratch + sums_bytes(shape));
    const int64_t count = workers(shape, omp_get_max_threads());
#pragma omp parallel for
    for (int64_t worker = 0; worker < count; worker++) {
        Task t = task_sizes(shape);
        t.op = op;
        t.room.a = floats + worker * task_floats(shape, backward);
        t.room.b = t.room.a + room_floats(&t);
        t.states = t.room.b + room_floats(&t) + chunk_floats(&t);
        t.kept = t.states + t.group * state_floats(&t);
        for (int64_t task = worker; task < shape->batch * shape->key_heads; task += count) {
            t.sequence = task / shape->key_heads;
            t.key_head = task % shape->key_heads;
            if (backward)
                run_backward(&t, (HeadSums *)scratch + task * t.group);
            else
                run_forward(&t);
        }
    }
}

void VARIANT(delta_rule_forward)(const DeltaRule *op, void *scratch) {
    run_tasks(op, scratch, false);
}

void VARIANT(delta_rule_backward)(const DeltaRule *op, void *scratch) {
    run_tasks(op, scratch, true);
    const HeadSums *sums = scratch;
    for (int64_t head = 0, heads = op->shape.value_heads; head < heads; head++) {
        HeadSums total = {0};
        for (int64_t sequence = 0; sequence < op->shape.batch; sequence++) {
            total.a_log += sums[sequence * heads + head].a_log;
            total.dt_bias += sums[sequence * heads + head].dt_bias;
        }
        gradient_set(op->d_a_log, head, total.a_log);
        gradient_set(op->d_dt_bias, head, total.dt_bias);
    }
}
