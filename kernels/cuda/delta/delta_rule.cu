/* The gated delta rule, in the letters of kernels/operations/delta.h. A block takes one chunk of
 * one value head, except in the two kernels that carry the state and its gradient from chunk to
 * chunk: there it takes 64 of a head's value columns, with its part of the state in registers. */
#include <type_traits>

#include "kernels/cuda/common/shares.cuh"
#include "kernels/cuda/delta/square.cuh"

static_assert(SIDE == DELTA_CHUNK, "a chunk's tokens are a square's rows");
constexpr int MAX_KEY_SQUARES = DELTA_MAX_HEAD_SIZE / SIDE;

/* One chunk of one value head: where its matrices lie. */
template <typename T>
struct Chunk {
    const DeltaShape &shape;
    const DeltaScratch &s;
    int64_t job, sequence, head, first;
    int count;

    __device__ __forceinline__ Chunk(const DeltaRule &op, const DeltaScratch &scratch,
                                     int64_t index)
        : shape(op.shape), s(scratch), job(index), sequence(job / s.chunks / shape.value_heads),
          head(job / s.chunks % shape.value_heads), first(job % s.chunks * SIDE),
          count((int)min64(SIDE, shape.seq_len - first)) {}

    __device__ __forceinline__ int64_t token() const { return sequence * shape.seq_len + first; }
    __device__ __forceinline__ RowFactors &factors(int row = Square::row()) const {
        return s.factors[job * SIDE + row];
    }
    __device__ __forceinline__ float gamma() const { return factors(SIDE - 1).in; }

    __device__ __forceinline__ Squares<T> rows(const void *data, int64_t width, int64_t column,
                                               int64_t columns) const {
        return {(T *)data + token() * width + column, width, count, (int)columns};
    }
    __device__ __forceinline__ Squares<T> queries(const void *qkv, bool keys = false) const {
        const int64_t key_head = head / (shape.value_heads / shape.key_heads);
        return rows(qkv, delta_channels(&shape),
                    (keys * shape.key_heads + key_head) * shape.key_size, shape.key_size);
    }
    __device__ __forceinline__ Squares<T> keys(const void *qkv) const { return queries(qkv, true); }
    __device__ __forceinline__ Squares<T> values(const void *qkv) const {
        return rows(qkv, delta_channels(&shape),
                    2 * shape.key_heads * shape.key_size + head * shape.value_size,
                    shape.value_size);
    }
    __device__ __forceinline__ Squares<T> results(const void *out) const {
        return rows(out, shape.value_heads * shape.value_size, head * shape.value_size,
                    shape.value_size);
    }

    /* Its part of an array of the scratch. */
    template <typename E = T>
    __device__ __forceinline__ Squares<E> own(void *array, int down = 1, int across = 1) const {
        return {(E *)array + job * down * across * SIDE * SIDE, across * SIDE, down * SIDE,
                across * SIDE};
    }
    __device__ __forceinline__ Squares<T> own_values(void *array) const {
        return own(array, 1, s.value_squares);
    }
    __device__ __forceinline__ Squares<T> own_state(void *array) const {
        return own(array, s.key_squares, s.value_squares);
    }
};

template <typename T>
struct DeltaShared : Multiplier<T> {
    float rows[2][SIDE]; /* a value of each token, for the other threads */

    static constexpr int ALIGNMENT = 32;
    static __device__ __forceinline__ DeltaShared &in(float *memory) {
        return *(DeltaShared *)((char *)memory + -(uintptr_t)memory % ALIGNMENT);
    }

    /* D, from the α of each thread's row. It is also left in `result`, and the αs in rows[0]. */
    __device__ __forceinline__ Square decays(float alpha) {
        __syncthreads();
        if (threadIdx.x % SQUARE_LANES == 0)
            rows[0][Square::row()] = alpha;
        __syncthreads();
        float decay = 0;
        for (int i = 0, j = threadIdx.x; j < SIDE && i < SIDE; i++)
            this->result.at[i][j] = decay = i == j ? 1 : decay * rows[0][i];
        __syncthreads();
        return this->result.get();
    }

    /* The transpose of (I + A)⁻¹, by substitution. The lanes of row c solve for column c: once they
     * know its element j, they take that one's part out of the later ones. */
    __device__ __forceinline__ Square inverse_transposed(const Square &a) {
        __syncthreads();
        this->result.set_transposed(a);
        __syncthreads();
        Square x;
        EACH_OWNED (i)
            x[i] = Square::column(i) == Square::row();
#pragma unroll
        for (int p = 0; p < Square::PACKS; p++)
#pragma unroll 1
            for (int lane = 0; lane < SQUARE_LANES; lane++)
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    const float known = __shfl_sync(0xFFFFFFFFu, x.packs[p][i], lane, SQUARE_LANES);
                    if (known != 0)
                        x = x + -known * this->result.get((p * SQUARE_LANES + lane) * PACK + i);
                }
        return x;
    }
};

#define DELTA_KERNEL(name)                                                                         \
    template <typename T>                                                                          \
    static __global__ void __launch_bounds__(SQUARE_BLOCK, 1) name(DeltaRule op, DeltaScratch s)

#define DELTA_SHARED(name)                                                                         \
    DYNAMIC_SHARED(shared_memory);                                                                 \
    DeltaShared<T> &name = DeltaShared<T>::in(shared_memory)

/* All of a chunk that does not depend on the state: the factors, (I + A)⁻ᵀ, P and A. */
DELTA_KERNEL(delta_prepare) {
    DELTA_SHARED(block);
    const Chunk<T> chunk(op, s, blockIdx.x);
    const Squares<T> queries = chunk.queries(op.qkv), keys = chunk.keys(op.qkv);
    float q_squares = DELTA_EPSILON, k_squares = DELTA_EPSILON;
    for (int d = 0; d < s.key_squares; d++) {
        const Square q = queries.get(0, d), k = keys.get(0, d);
        q_squares += row_sum(q * q);
        k_squares += row_sum(k * k);
    }
    const DeltaGates gates =
        delta_gates(&op, chunk.sequence, chunk.first + Square::row(), chunk.head);
    RowFactors f = {1 / sqrtf(q_squares * (float)op.shape.key_size),
                    1 / sqrtf(k_squares),
                    1,
                    0,
                    gates.beta,
                    gates.alpha,
                    gates.log_alpha,
                    gates.slope};
    Square qk = {}, kk = {};
    for (int d = 0; d < s.key_squares; d++) {
        const Square k = f.k * keys.get(0, d);
        qk = qk + block.template multiply<RIGHT_TRANSPOSED>(f.q * queries.get(0, d), k);
        kk = kk + block.template multiply<RIGHT_TRANSPOSED>(k, k);
    }
    const Square decay = block.decays(f.alpha), a = below_diagonal(f.beta * kk * decay);
    f.in = block.rows[0][0] * block.result.at[Square::row()][0];
    f.out = block.result.at[SIDE - 1][Square::row()];
    if (threadIdx.x % SQUARE_LANES == 0)
        chunk.factors() = f;
    chunk.own(s.p).set(0, 0, qk * decay);
    if (s.a)
        chunk.own(s.a).set(0, 0, a);
    chunk.own(s.inverse).set(0, 0, block.inverse_transposed(a));
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): d is a name to declare. */
#define EACH_KEY_SQUARE(d)                                                                         \
    _Pragma("unroll") for (int d = 0; d < MAX_KEY_SQUARES; d++) if (d < s.key_squares)

/* Leaves each chunk's U, and the state that it starts from. */
DELTA_KERNEL(delta_states) {
    DELTA_SHARED(block);
    const int64_t head = blockIdx.x / s.value_squares;
    const int e = blockIdx.x % s.value_squares;
    const DeltaShape &shape = op.shape;
    const Squares<float> carried = {
        op.state ? op.state + head * shape.key_size * shape.value_size : nullptr, shape.value_size,
        op.state ? (int)shape.key_size : 0, (int)shape.value_size};
    Square state[MAX_KEY_SQUARES] = {};
    EACH_KEY_SQUARE (d)
        state[d] = carried.get(d, e);
    for (int64_t c = 0; c < s.chunks; c++) {
        const Chunk<T> chunk(op, s, head * s.chunks + c);
        const RowFactors f = chunk.factors();
        const float gamma = chunk.gamma();
        const Squares<T> keys = chunk.keys(op.qkv);
        const Square inverse = chunk.own(s.inverse).get(0, 0);
        Square y = chunk.values(op.qkv).get(0, e);
        EACH_KEY_SQUARE (d) {
            chunk.own_state(s.states).set(d, e, state[d]);
            y = y + -f.in * block.multiply(f.k * keys.get(0, d), state[d]);
        }
        const Square u = block.template multiply<LEFT_TRANSPOSED>(inverse, f.beta * y);
        chunk.own_values(s.u).set(0, e, u);
        EACH_KEY_SQUARE (d)
            state[d] = gamma * state[d] +
                       block.template multiply<LEFT_TRANSPOSED>(f.k * keys.get(0, d), f.out * u);
    }
    EACH_KEY_SQUARE (d)
        carried.set(d, e, state[d]);
}

DELTA_KERNEL(delta_results) {
    DELTA_SHARED(block);
    const Chunk<T> chunk(op, s, blockIdx.x);
    const RowFactors f = chunk.factors();
    const Square p = chunk.own(s.p).get(0, 0);
    for (int e = 0; e < s.value_squares; e++) {
        Square o = block.multiply(p, chunk.own_values(s.u).get(0, e));
        for (int d = 0; d < s.key_squares; d++)
            o = o + f.in * block.multiply(f.q * chunk.queries(op.qkv).get(0, d),
                                          chunk.own_state(s.states).get(d, e));
        chunk.results(op.out).set(0, e, o);
    }
}

/* Leaves each chunk's dY and dV, and the gradient of the state that it ends with. */
DELTA_KERNEL(delta_state_gradients) {
    DELTA_SHARED(block);
    const int64_t head = blockIdx.x / s.value_squares;
    const int e = blockIdx.x % s.value_squares;
    Square d_state[MAX_KEY_SQUARES] = {};
    for (int64_t c = s.chunks - 1; c >= 0; c--) {
        const Chunk<T> chunk(op, s, head * s.chunks + c);
        const RowFactors f = chunk.factors();
        const float gamma = chunk.gamma();
        const Squares<T> queries = chunk.queries(op.qkv), keys = chunk.keys(op.qkv);
        const Square d_o = chunk.results(op.d_out).get(0, e);
        Square d_u = block.template multiply<LEFT_TRANSPOSED>(chunk.own(s.p).get(0, 0), d_o);
        EACH_KEY_SQUARE (d) {
            chunk.own_state(s.d_states).set(d, e, d_state[d]);
            d_u = d_u + f.out * block.multiply(f.k * keys.get(0, d), d_state[d]);
        }
        const Square d_y = block.multiply(chunk.own(s.inverse).get(0, 0), d_u);
        chunk.own_values(s.d_y).set(0, e, d_y);
        chunk.values(op.d_qkv).set(0, e, f.beta * d_y);
        EACH_KEY_SQUARE (d) {
            d_state[d] = gamma * d_state[d] + block.template multiply<LEFT_TRANSPOSED>(
                                                  f.q * queries.get(0, d), f.in * d_o);
            d_state[d] = d_state[d] + block.template multiply<LEFT_TRANSPOSED>(
                                          f.k * keys.get(0, d), -f.in * f.beta * d_y);
        }
    }
}

/* The gradient of the log α of the thread's row. `pairs` is D ∘ dD, and the others are the row's
 * `in` and `out` times their gradients, and its part of the same for γ. */
template <typename T>
static __device__ __forceinline__ float d_log_alpha(DeltaShared<T> &block, const Square &pairs,
                                                    float of_in, float of_out, float of_gamma) {
    of_gamma = block_sum(threadIdx.x % SQUARE_LANES == 0 ? of_gamma : 0);
    block.result.set(pairs);
    if (threadIdx.x % SQUARE_LANES == 0) {
        block.rows[0][Square::row()] = of_in;
        block.rows[1][Square::row()] = of_out;
    }
    __syncthreads();
    float below = 0;
    for (int i = SIDE - 1, j = threadIdx.x; j < SIDE && i >= 0; i--)
        block.result.at[i][j] = below += block.result.at[i][j];
    __syncthreads();
    Square terms = block.result.get();
    EACH_OWNED (i) {
        const int j = Square::column(i);
        terms[i] = j < Square::row() ? terms[i] + block.rows[1][j] : block.rows[0][j];
    }
    return row_sum(terms) + of_gamma;
}

/* Writes d_a and d_b, and leaves the head's part of the other gradients. */
DELTA_KERNEL(delta_chunk_gradients) {
    DELTA_SHARED(block);
    const Chunk<T> chunk(op, s, blockIdx.x);
    const RowFactors f = chunk.factors();
    const Squares<T> us = chunk.own_values(s.u), d_ys = chunk.own_values(s.d_y);
    const Squares<T> d_os = chunk.results(op.d_out);
    Square d_p = {}, d_a = {};
    float d_b = 0;
    for (int e = 0; e < s.value_squares; e++) {
        const Square u = us.get(0, e), d_y = d_ys.get(0, e);
        d_b += (1 - f.beta) * row_sum(d_y * u);
        d_p = d_p + block.template multiply<RIGHT_TRANSPOSED>(d_os.get(0, e), u);
        d_a = d_a + block.template multiply<RIGHT_TRANSPOSED>(-1 * d_y, u);
    }
    const Square pairs = d_p * chunk.own(s.p).get(0, 0) + d_a * chunk.own(s.a).get(0, 0);
    const Square decay = block.decays(f.alpha);
    const Square d_qk = d_p * decay, d_kk = below_diagonal(f.beta * d_a * decay);

    float of_in = 0, of_out = 0, of_gamma = 0;
    for (int d = 0; d < s.key_squares; d++) {
        const Square q = f.q * chunk.queries(op.qkv).get(0, d);
        const Square k = f.k * chunk.keys(op.qkv).get(0, d);
        Square d_q = block.multiply(d_qk, k), d_k = block.multiply(d_kk, k);
        d_k = d_k + block.template multiply<LEFT_TRANSPOSED>(d_kk, k);
        d_k = d_k + block.template multiply<LEFT_TRANSPOSED>(d_qk, q);
        for (int e = 0; e < s.value_squares; e++) {
            const Square state = chunk.own_state(s.states).get(d, e);
            Square x = f.in * block.template multiply<RIGHT_TRANSPOSED>(d_os.get(0, e), state);
            of_in += row_sum(x * q);
            d_q = d_q + x;
            x = -f.in * f.beta * block.template multiply<RIGHT_TRANSPOSED>(d_ys.get(0, e), state);
            of_in += row_sum(x * k);
            d_k = d_k + x;
            const Square d_state = chunk.own_state(s.d_states).get(d, e);
            of_gamma += row_sum(state * d_state);
            x = f.out * block.template multiply<RIGHT_TRANSPOSED>(us.get(0, e), d_state);
            of_out += row_sum(x * k);
            d_k = d_k + x;
        }
        chunk.template own<float>(s.d_q, 1, s.key_squares).set(0, d, d_q);
        chunk.template own<float>(s.d_k, 1, s.key_squares).set(0, d, d_k);
    }

    const float total = d_log_alpha(block, pairs, of_in, of_out, chunk.gamma() * of_gamma);
    const bool writes = threadIdx.x % SQUARE_LANES == 0 && Square::row() < chunk.count;
    if (writes) {
        const int64_t at = (chunk.token() + Square::row()) * op.gate_stride + chunk.head;
        set_rounded((T *)op.d_a + at, total * f.slope);
        set_rounded((T *)op.d_b + at, d_b);
    }
    const float d_a_log = block_sum(writes ? total * f.log_alpha : 0);
    const float d_dt_bias = block_sum(writes ? total * f.slope : 0);
    if (threadIdx.x == 0) {
        const int64_t at =
            (chunk.sequence * s.chunks + chunk.first / SIDE) * op.shape.value_heads + chunk.head;
        s.d_a_log[at] = d_a_log;
        s.d_dt_bias[at] = d_dt_bias;
    }
}

/* A block takes a chunk of one query or key head: it adds up its value heads' parts, and takes them
 * back through the scaling to length. */
DELTA_KERNEL(delta_key_gradients) {
    const bool keys = blockIdx.x % 2;
    const int64_t group = op.shape.value_heads / op.shape.key_heads, index = blockIdx.x / 2;
    const Chunk<T> chunk(op, s, index / s.chunks * group * s.chunks + index % s.chunks);
    const float factor = keys ? chunk.factors().k : chunk.factors().q;
    const Squares<T> raw = chunk.queries(op.qkv, keys);
    Square sums[MAX_KEY_SQUARES] = {};
    float along = 0;
    EACH_KEY_SQUARE (d) {
        Squares<float> parts = chunk.template own<float>(keys ? s.d_k : s.d_q, 1, s.key_squares);
        for (int64_t member = 0; member < group; member++) {
            sums[d] = sums[d] + parts.get(0, d);
            parts.data += s.chunks * parts.rows * parts.columns;
        }
        along += row_sum(factor * raw.get(0, d) * sums[d]);
    }
    along *= factor * (keys ? 1 : (float)op.shape.key_size);
    EACH_KEY_SQUARE (d)
        chunk.queries(op.d_qkv, keys).set(0, d, factor * (sums[d] + -along * raw.get(0, d)));
}

template <typename T>
static void launch_delta(cudaStream_t stream, const DeltaRule *op, void *scratch, bool backward) {
    const DeltaShape &shape = op->shape;
    const DeltaScratch s = delta_scratch_lay_out(&shape, backward, scratch);
    auto launch = [&](void (*kernel)(DeltaRule, DeltaScratch), int64_t blocks) {
        constexpr int BYTES = sizeof(DeltaShared<T>) + DeltaShared<T>::ALIGNMENT;
        /* Past 48 KiB a kernel has to ask. If that is refused, so is the launch. */
        (void)cudaFuncSetAttribute((const void *)kernel,
                                   cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES);
        LAUNCH(kernel, grid_for(blocks), SQUARE_BLOCK, BYTES, stream, *op, s);
    };
    const int64_t strips = shape.batch * shape.value_heads * s.value_squares;
    launch(delta_prepare<T>, s.jobs);
    launch(delta_states<T>, strips);
    if (!backward)
        return launch(delta_results<T>, s.jobs);
    launch(delta_state_gradients<T>, strips);
    launch(delta_chunk_gradients<T>, s.jobs);
    launch(delta_key_gradients<T>, 2 * shape.batch * shape.key_heads * s.chunks);
    auto add_up = [&](const float *shares, const Gradient &to) {
        if (to.data)
            launch_sum_shares(stream, {shares, shape.batch * s.chunks, shape.value_heads, to.dtype,
                                       to.data, to.accumulate});
    };
    add_up(s.d_a_log, op->d_a_log);
    add_up(s.d_dt_bias, op->d_dt_bias);
}

extern "C" void launch_delta_rule_forward(cudaStream_t stream, const DeltaRule *op, void *scratch) {
    FOR_DTYPE(op->shape.dtype, launch_delta)(stream, op, scratch, false);
}

extern "C" void launch_delta_rule_backward(cudaStream_t stream, const DeltaRule *op,
                                           void *scratch) {
    FOR_DTYPE(op->shape.dtype, launch_delta)(stream, op, scratch, true);
}
