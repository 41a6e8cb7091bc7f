/* Attention in fp32 arithmetic, tile by tile, for whatever cuDNN does not take. Scores never
 * leave the chip. The backward pass is two kernels, one that owns queries and one that owns keys,
 * so each gradient has one writer: no atomics and no workspace, for computing the scores twice. */
#include <float.h>

#include "kernels/cuda/ops/attention_tile.cuh"

/* Blocks on a multiprocessor. Left to guess, the compiler aims for more and spills registers. */
[[maybe_unused]] constexpr int RESIDENT = 2;

/* One query head of one sequence, with its key and value head. */
template <typename T>
struct Head {
    int64_t length, q_stride, kv_stride, out_stride;
    int size, value_size;
    float scale, cap;
    /* Offsets of position 0 in q, k, v, out and log_sum_exp, and in their gradients. */
    int64_t query, key, value, out, statistics;
    int64_t first_token, number; /* of its sequence in the batch, and of the head */
    uint64_t mask_key;

    __device__ Head(const Attention &op, int64_t sequence, int64_t head)
        : Head(op.shape, sequence, head, mask_head_key(&op.place, sequence, head)) {}

    __device__ Head(const AttentionShape &shape, int64_t sequence, int64_t head,
                    uint64_t key_of_mask)
        : length(shape.seq_len), q_stride(shape.q_stride), kv_stride(shape.kv_stride),
          out_stride(shape.heads * shape.value_size), size((int)shape.head_size),
          value_size((int)shape.value_size), scale((float)shape.scale), cap(shape.soft_cap),
          query(sequence * length * q_stride + head * size),
          key(sequence * length * kv_stride + head / (shape.heads / shape.kv_heads) * size),
          value(sequence * length * kv_stride + head / (shape.heads / shape.kv_heads) * value_size),
          out(sequence * length * out_stride + head * value_size),
          statistics((sequence * shape.heads + head) * length), first_token(sequence * length),
          number(head), mask_key(key_of_mask) {}

    /* From q·k: the score, and its derivative. */
    __device__ __forceinline__ float score(float dot, float &slope) const {
        slope = scale;
        if (cap == 0)
            return dot * scale;
        const float tangent = tanhf(dot * scale / cap);
        slope *= 1 - tangent * tangent;
        return cap * tangent;
    }

    template <int D>
    __device__ __forceinline__ void fill_queries(float *tile, const Attention &op,
                                                 int64_t first) const {
        Tile<D>::fill(op.shape.dtype, tile, (const T *)op.q + query + first * q_stride, q_stride,
                      length - first, size);
    }

    template <int D>
    __device__ __forceinline__ void fill_keys(float *keys, float *values, const Attention &op,
                                              int64_t first) const {
        const int64_t row = first * kv_stride, rows = length - first;
        Tile<D>::fill(op.shape.dtype, keys, (const T *)op.k + key + row, kv_stride, rows, size);
        Tile<D>::fill(op.shape.dtype, values, (const T *)op.v + value + row, kv_stride, rows,
                      value_size);
    }

    template <int D>
    __device__ __forceinline__ void write_queries(const Attention &op, int64_t first,
                                                  const typename Tile<D>::Sums &sums) const {
        Tile<D>::write(op.shape.dtype, (T *)op.d_q + query + first * q_stride, q_stride,
                       length - first, size, sums);
    }

    template <int D>
    __device__ __forceinline__ void write_keys(const Attention &op, int64_t first,
                                               const typename Tile<D>::Sums &d_key,
                                               const typename Tile<D>::Sums &d_value) const {
        const int64_t row = first * kv_stride, rows = length - first;
        Tile<D>::write(op.shape.dtype, (T *)op.d_k + key + row, kv_stride, rows, size, d_key);
        Tile<D>::write(op.shape.dtype, (T *)op.d_v + value + row, kv_stride, rows, value_size,
                       d_value);
    }
};

/* The tile of one head of one sequence that a block owns. */
struct Job {
    int64_t sequence, head, tile;
};

/* Tile 0 of every head comes first. Causal work grows with a query tile's number and shrinks with a
 * key tile's, and a kernel counts so that the longest jobs start first. */
static __device__ __forceinline__ Job job_of(int64_t index, int64_t batch, int64_t heads) {
    return {index / heads % batch, index % heads, index / heads / batch};
}

static __device__ float document_factor(MaskRate rate, const MaskPlace &place, int64_t token,
                                        int64_t length, int64_t head, int64_t key) {
    return mask_factor(rate, mask_query_key(&place, token, length, head),
                       key - mask_origin(&place, token));
}

/* A tile of queries against a tile of keys. Its functions take their rows. */
struct Meeting {
    int64_t first_query, first_key;

    __device__ Meeting(int64_t queries, int64_t keys) : first_query(queries), first_key(keys) {}

    template <typename T>
    __device__ __forceinline__ float factor(MaskRate rate, const MaskPlace &place,
                                            const Head<T> &head, int query, int key) const {
        if (!place.sequences)
            return mask_factor(rate, mask_row_key(head.mask_key, first_query + query),
                               first_key + key);
        return document_factor(rate, place,
                               head.first_token + min64(first_query + query, head.length - 1),
                               head.length, head.number, first_key + key);
    }
};

/* For each row that a thread owns, the keys that that query sees, or the queries that see that key.
 * Rows past the end repeat the last. */
template <int D>
struct Reach {
    int first[Tile<D>::OWNED], count[Tile<D>::OWNED];

    __device__ __forceinline__ Reach(const Attention &op, const Job &job, bool of_queries) {
#pragma unroll
        for (int r = 0; r < Tile<D>::OWNED; r++) {
            const int64_t position =
                min64(job.tile * Tile<D>::ROWS + Tile<D>::owned(r), op.shape.seq_len - 1);
            first[r] = (int)(of_queries ? attention_first_seen(&op, job.sequence, position)
                                        : attention_seen_from(&op, job.sequence, position));
            count[r] = (int)(of_queries ? attention_keys_end(&op, job.sequence, position)
                                        : attention_seen_until(&op, job.sequence, position)) -
                       first[r];
        }
    }

    __device__ __forceinline__ bool has(int r, int64_t position) const {
        return (unsigned)((int)position - first[r]) < (unsigned)count[r];
    }
};

/* The first tile of keys that a job's queries see. */
template <int D>
static __device__ __forceinline__ int64_t first_visit(const Attention &op, const Job &job) {
    return attention_first_seen(&op, job.sequence, job.tile * Tile<D>::ROWS) / Tile<D>::ROWS *
           Tile<D>::ROWS;
}

template <int D>
static __device__ __forceinline__ int64_t last_position(const Attention &op, const Job &job) {
    return min64((job.tile + 1) * Tile<D>::ROWS, op.shape.seq_len) - 1;
}

/* Turns scores into weights relative to each row's running maximum, and rescales what has been
 * summed so far to match. */
template <int D, typename T>
static __device__ __forceinline__ void
soften(typename Tile<D>::Scores &scores, const Meeting &meeting, const Reach<D> &reach,
       const Head<T> &head, float (&max)[Tile<D>::OWNED], float (&sum)[Tile<D>::OWNED],
       typename Tile<D>::Sums &out) {
    using Tiles = Tile<D>;
#pragma unroll
    for (int r = 0; r < Tiles::OWNED; r++) {
        float new_max = max[r];
#pragma unroll
        for (int s = 0; s < Tiles::SEEN; s++) {
            const bool visible = reach.has(r, meeting.first_key + Tiles::seen(s));
            float slope;
            scores[r][s] = visible ? head.score(scores[r][s], slope) : -INFINITY;
            new_max = fmaxf(new_max, scores[r][s]);
        }
        new_max = lanes_reduce<TEAM>(new_max, Max());
        const float shrink = fast_exp(max[r] - new_max);
        max[r] = new_max;
        sum[r] *= shrink;
        Tiles::scale_row(out, r, shrink);
#pragma unroll
        for (int s = 0; s < Tiles::SEEN; s++) {
            scores[r][s] = fast_exp(scores[r][s] - new_max);
            sum[r] += scores[r][s];
        }
    }
}

template <int D>
constexpr int FORWARD_FLOATS = 3 * Tile<D>::FLOATS + Tile<D>::SQUARE_FLOATS;

template <typename T, int D>
static __global__ void __launch_bounds__(Tile<D>::BLOCK, RESIDENT)
    forward(Attention op, const Variables *variables, int64_t jobs) {
    restore_place(&op.place, variables);
    using Tiles = Tile<D>;
    DYNAMIC_SHARED(shared);
    float *queries = shared, *keys = queries + Tiles::FLOATS, *values = keys + Tiles::FLOATS;
    float *square = values + Tiles::FLOATS;
    for (int64_t index = blockIdx.x; index < jobs; index += gridDim.x) {
        const Job job = job_of(jobs - 1 - index, op.shape.batch, op.shape.heads);
        const Head<T> head(op, job.sequence, job.head);
        const int64_t first = job.tile * Tiles::ROWS;
        head.template fill_queries<D>(queries, op, first);

        typename Tiles::Sums out = {};
        float max[Tiles::OWNED], sum[Tiles::OWNED] = {}; /* each lane sums its own scores */
#pragma unroll
        for (int r = 0; r < Tiles::OWNED; r++)
            max[r] = -FLT_MAX;
        const Reach<D> reach(op, job, true);
        const int64_t end = attention_keys_end(&op, job.sequence, last_position<D>(op, job));
        for (int64_t visit = first_visit<D>(op, job); visit < end; visit += Tiles::ROWS) {
            head.template fill_keys<D>(keys, values, op, visit);
            __syncthreads();
            typename Tiles::Scores scores;
            Tiles::multiply(queries, keys, head.size, scores);
            const Meeting meeting(first, visit);
            soften<D>(scores, meeting, reach, head, max, sum, out);
            if (op.shape.dropout > 0) {
#pragma unroll
                for (int i = 0; i < Tiles::OWNED * Tiles::SEEN; i++) {
                    const int r = i / Tiles::SEEN, s = i % Tiles::SEEN;
                    scores[r][s] *= meeting.factor(mask_rate(op.shape.dropout), op.place, head,
                                                   Tiles::owned(r), Tiles::seen(s));
                }
            }
            Tiles::add_weighted(scores, square, values, out);
            __syncthreads();
        }

#pragma unroll
        for (int r = 0; r < Tiles::OWNED; r++) {
            const float total = lanes_reduce<TEAM>(sum[r], Sum());
            const int64_t position = first + Tiles::owned(r);
            Tiles::scale_row(out, r, 1 / total);
            if (threadIdx.x % TEAM == 0 && position < head.length)
                op.log_sum_exp[head.statistics + position] = max[r] + logf(total);
        }
        Tiles::write(op.shape.dtype, (T *)op.out + head.out + first * head.out_stride,
                     head.out_stride, head.length - first, head.value_size, out);
    }
}

/* The shared memory of both backward kernels. */
template <int D>
struct BackwardTiles {
    using Tiles = Tile<D>;
    float queries[Tiles::FLOATS], d_outs[Tiles::FLOATS], keys[Tiles::FLOATS], values[Tiles::FLOATS];
    float squares[2][Tiles::SQUARE_FLOATS];
    float log_sum_exp[Tiles::ROWS], delta[Tiles::ROWS]; /* of each query; delta is d_out · out */

    /* Positions past the end get zeros throughout, and so add nothing to any gradient. */
    template <typename T>
    __device__ __forceinline__ void fill_queries(const Attention &op, const Head<T> &head,
                                                 int64_t first) {
        const T *out = (const T *)op.out + head.out, *d_out = (const T *)op.d_out + head.out;
        head.template fill_queries<D>(queries, op, first);
        Tiles::fill(op.shape.dtype, d_outs, d_out + first * head.out_stride, head.out_stride,
                    head.length - first, head.value_size);
        for (int r = 0; r < Tiles::OWNED; r++) {
            const int64_t position = first + Tiles::owned(r), row = position * head.out_stride;
            const int size = position < head.length ? head.value_size : 0;
            float sum = 0;
            for (int column = Tiles::seen(0) * PACK; column < size; column += TEAM * PACK) {
                const Pack<float> a = Tiles::widened(op.shape.dtype, load(out + row, column, size)),
                                  b = Tiles::widened(op.shape.dtype,
                                                     load(d_out + row, column, size));
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    sum += a[i] * b[i];
            }
            sum = lanes_reduce<TEAM>(sum, Sum());
            if (threadIdx.x % TEAM == 0) {
                delta[Tiles::owned(r)] = sum;
                log_sum_exp[Tiles::owned(r)] =
                    size ? op.log_sum_exp[head.statistics + position] : 0;
            }
        }
    }

    /* With m the dropout factors: the weights p · m, in `p`, and the gradients of q·k, which are
     * slope · p · (m · d_out·v − delta). */
    template <bool OWNS_QUERIES, typename T>
    __device__ __forceinline__ void differentiate(const Attention &op, const Head<T> &head,
                                                  const Meeting &meeting, const Reach<D> &reach,
                                                  typename Tiles::Scores &p,
                                                  typename Tiles::Scores &d_scores) const {
        const MaskRate rate = mask_rate(op.shape.dropout);
        Tiles::multiply(OWNS_QUERIES ? queries : keys, OWNS_QUERIES ? keys : queries, head.size, p);
        Tiles::multiply(OWNS_QUERIES ? d_outs : values, OWNS_QUERIES ? values : d_outs,
                        head.value_size, d_scores);
#pragma unroll
        for (int i = 0; i < Tiles::OWNED * Tiles::SEEN; i++) {
            const int r = i / Tiles::SEEN, s = i % Tiles::SEEN;
            const int query = OWNS_QUERIES ? Tiles::owned(r) : Tiles::seen(s);
            const int key = OWNS_QUERIES ? Tiles::seen(s) : Tiles::owned(r);
            float slope;
            const float score = head.score(p[r][s], slope);
            const int64_t other =
                OWNS_QUERIES ? meeting.first_key + key : meeting.first_query + query;
            p[r][s] = reach.has(r, other) ? fast_exp(score - log_sum_exp[query]) : 0;
            const float m =
                op.shape.dropout > 0 ? meeting.factor(rate, op.place, head, query, key) : 1;
            d_scores[r][s] = slope * p[r][s] * (m * d_scores[r][s] - delta[query]);
            p[r][s] *= m;
        }
    }
};

template <typename T, int D>
static __global__ void __launch_bounds__(Tile<D>::BLOCK, RESIDENT)
    backward_queries(Attention op, const Variables *variables, int64_t jobs) {
    restore_place(&op.place, variables);
    using Tiles = Tile<D>;
    DYNAMIC_SHARED(shared);
    BackwardTiles<D> &tiles = *reinterpret_cast<BackwardTiles<D> *>(shared);
    for (int64_t index = blockIdx.x; index < jobs; index += gridDim.x) {
        const Job job = job_of(jobs - 1 - index, op.shape.batch, op.shape.heads);
        const Head<T> head(op, job.sequence, job.head);
        const int64_t first = job.tile * Tiles::ROWS;
        tiles.fill_queries(op, head, first);
        typename Tiles::Sums d_query = {};
        const Reach<D> reach(op, job, true);
        const int64_t end = attention_keys_end(&op, job.sequence, last_position<D>(op, job));
        for (int64_t visit = first_visit<D>(op, job); visit < end; visit += Tiles::ROWS) {
            head.template fill_keys<D>(tiles.keys, tiles.values, op, visit);
            __syncthreads();
            typename Tiles::Scores p, d_scores;
            tiles.template differentiate<true>(op, head, Meeting(first, visit), reach, p, d_scores);
            Tiles::add_weighted(d_scores, tiles.squares[0], tiles.keys, d_query);
            __syncthreads();
        }
        head.template write_queries<D>(op, first, d_query);
    }
}

template <typename T, int D>
static __global__ void __launch_bounds__(Tile<D>::BLOCK, RESIDENT)
    backward_keys(Attention op, const Variables *variables, int64_t jobs) {
    restore_place(&op.place, variables);
    using Tiles = Tile<D>;
    DYNAMIC_SHARED(shared);
    BackwardTiles<D> &tiles = *reinterpret_cast<BackwardTiles<D> *>(shared);
    const int64_t group = op.shape.heads / op.shape.kv_heads;
    for (int64_t index = blockIdx.x; index < jobs; index += gridDim.x) {
        const Job job = job_of(index, op.shape.batch, op.shape.kv_heads);
        Head<T> head(op, job.sequence, job.head * group);
        const int64_t first = job.tile * Tiles::ROWS;
        head.template fill_keys<D>(tiles.keys, tiles.values, op, first);
        typename Tiles::Sums d_key = {}, d_value = {};
        const Reach<D> reach(op, job, false);
        const int64_t begin =
            attention_seen_from(&op, job.sequence, first) / Tiles::ROWS * Tiles::ROWS;
        const int64_t end = attention_seen_until(&op, job.sequence, last_position<D>(op, job));
        for (int64_t member = 0; member < group; member++) {
            head = Head<T>(op, job.sequence, job.head * group + member);
            for (int64_t visit = begin; visit < end; visit += Tiles::ROWS) {
                tiles.fill_queries(op, head, visit);
                __syncthreads();
                typename Tiles::Scores p, d_scores;
                tiles.template differentiate<false>(op, head, Meeting(visit, first), reach, p,
                                                    d_scores);
                Tiles::add_weighted(p, tiles.squares[0], tiles.d_outs, d_value);
                Tiles::add_weighted(d_scores, tiles.squares[1], tiles.queries, d_key);
                __syncthreads();
            }
        }
        head.template write_keys<D>(op, first, d_key, d_value);
    }
}

/* Runs `kernel` on every tile of `heads` heads of each sequence. */
template <int D>
static void launch_tiles(void (*kernel)(Attention, const Variables *, int64_t), size_t shared_bytes,
                         int64_t heads, cudaStream_t stream, const Attention *op,
                         const Variables *variables) {
    const int64_t jobs = op->shape.batch * heads * divide_up(op->shape.seq_len, Tile<D>::ROWS);
    /* Past 48 KiB a kernel has to ask. If that is refused, so is the launch. */
    (void)cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               (int)shared_bytes);
    LAUNCH(kernel, grid_for(jobs), Tile<D>::BLOCK, shared_bytes, stream, *op, variables, jobs);
}

/* Takes the narrowest tile that holds a head. */
template <typename T, int D = 32>
static void launch_pass(cudaStream_t stream, const Attention *op, const Variables *variables,
                        bool backward) {
    if constexpr (D < ATTENTION_MAX_HEAD_SIZE)
        if (max64(op->shape.head_size, op->shape.value_size) > D)
            return launch_pass<T, 2 * D>(stream, op, variables, backward);
    const AttentionShape &shape = op->shape;
    if (backward) {
        launch_tiles<D>(backward_keys<T, D>, sizeof(BackwardTiles<D>), shape.kv_heads, stream, op,
                        variables);
        launch_tiles<D>(backward_queries<T, D>, sizeof(BackwardTiles<D>), shape.heads, stream, op,
                        variables);
    } else {
        launch_tiles<D>(forward<T, D>, FORWARD_FLOATS<D> * sizeof(float), shape.heads, stream, op,
                        variables);
    }
}

extern "C" void launch_plain_attention_forward(cudaStream_t stream, const Attention *op,
                                               const Variables *variables) {
    (op->shape.dtype == DTYPE_F32 ? launch_pass<float> : launch_pass<Bf16>)(stream, op, variables,
                                                                            false);
}

extern "C" void launch_plain_attention_backward(cudaStream_t stream, const Attention *op,
                                                const Variables *variables) {
    (op->shape.dtype == DTYPE_F32 ? launch_pass<float> : launch_pass<Bf16>)(stream, op, variables,
                                                                            true);
}
