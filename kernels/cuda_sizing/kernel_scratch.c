#include "kernels/cuda_sizing/kernel_scratch.h"

#include "kernels/operations/routing.h"
#include "kernels/operations/update.h"

int64_t shares_scratch_bytes(int64_t width) {
    return max64((int64_t)SHARING_THREADS * PACK, MULTIPROCESSORS * width) * (int64_t)sizeof(float);
}

int64_t sort_choices_scratch_bytes(void) {
    return (int64_t)SORT_PARTS * ROUTE_MAX_EXPERTS * (int64_t)sizeof(int32_t);
}

int64_t square_sum_scratch_bytes(void) {
    return SUMMING_BLOCKS * (int64_t)sizeof(double);
}

int64_t measure_scratch_bytes(void) {
    return SUMMING_BLOCKS * (int64_t)sizeof(Measures);
}

int64_t convolution_runs(const DeltaShape *shape) {
    return min64(divide_up(shape->batch * shape->seq_len, 8),
                 divide_up(SHARING_THREADS, convolution_packs(shape)));
}

int64_t convolution_scratch_bytes(const DeltaShape *shape) {
    return convolution_runs(shape) * delta_channels(shape) * shape->taps * (int64_t)sizeof(float);
}

static void *take(DeltaScratch *s, void *scratch, int64_t bytes_of_job) {
    void *start = scratch ? (char *)scratch + s->bytes : NULL;
    s->bytes += round_up(s->jobs * bytes_of_job, 256);
    return start;
}

DeltaScratch delta_scratch_lay_out(const DeltaShape *shape, bool backward, void *scratch) {
    DeltaScratch s = {.chunks = divide_up(shape->seq_len, DELTA_CHUNK),
                      .key_squares = (int)divide_up(shape->key_size, DELTA_CHUNK),
                      .value_squares = (int)divide_up(shape->value_size, DELTA_CHUNK)};
    s.jobs = shape->batch * shape->value_heads * s.chunks;
    const int64_t elements = (int64_t)DELTA_CHUNK * DELTA_CHUNK;
    const int64_t square = elements * dtype_size(shape->dtype);
    s.factors = take(&s, scratch, DELTA_CHUNK * (int64_t)sizeof(RowFactors));
    s.inverse = take(&s, scratch, square);
    s.p = take(&s, scratch, square);
    s.u = take(&s, scratch, s.value_squares * square);
    s.states = take(&s, scratch, square * s.key_squares * s.value_squares);
    if (!backward)
        return s;
    s.a = take(&s, scratch, square);
    s.d_y = take(&s, scratch, s.value_squares * square);
    s.d_states = take(&s, scratch, square * s.key_squares * s.value_squares);
    s.d_q = take(&s, scratch, s.key_squares * elements * (int64_t)sizeof(float));
    s.d_k = take(&s, scratch, s.key_squares * elements * (int64_t)sizeof(float));
    s.d_a_log = take(&s, scratch, sizeof(float));
    s.d_dt_bias = take(&s, scratch, sizeof(float));
    return s;
}

int64_t delta_scratch_bytes(const DeltaShape *shape, bool backward) {
    return delta_scratch_lay_out(shape, backward, NULL).bytes;
}
