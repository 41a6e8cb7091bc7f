/* The causal depthwise convolution. The scratch holds the weights as [taps, pitch], nearest tap
 * first, and then each thread's sums of their gradient in that order. */
#include <omp.h>

#include "kernels/cpu/vector/declarations.h"

static int64_t pitch_of(const DeltaShape *shape) {
    return round_up(delta_channels(shape), 16);
}

int64_t VARIANT(convolution_scratch_bytes)(const DeltaShape *shape, int threads) {
    return (1 + threads) * shape->taps * pitch_of(shape) * (int64_t)sizeof(float);
}

typedef struct {
    DType dtype;
    int64_t tokens, channels, taps, pitch;
    const float *weights;
} Filter;

static Filter filter_of(const Convolution *op, float *scratch) {
    const DeltaShape *shape = &op->shape;
    const Filter f = {shape->dtype,          shape->batch * shape->seq_len,
                      delta_channels(shape), shape->taps,
                      pitch_of(shape),       scratch};
    for (int64_t back = 0; back < f.taps; back++)
        for (int64_t c = 0; c < f.pitch; c++)
            scratch[back * f.pitch + c] =
                c < f.channels ? load_one(f.dtype, op->weight, (c + 1) * f.taps - 1 - back) : 0;
    return f;
}

/* The rows that the taps meet from one token, nearest first. */
typedef struct {
    const void *rows[CONVOLUTION_MAX_TAPS];
    int count;
} Window;

INLINE Window window_back(const Convolution *op, int64_t t) {
    Window window = {.count = convolution_taps_back(op, t)};
    for (int back = 0; back < window.count; back++)
        window.rows[back] = back <= t ? dtype_at(op->shape.dtype, op->x, (t - back) * op->stride)
                                      : dtype_at(op->shape.dtype, op->before,
                                                 (op->shape.taps - 1 + t - back) * op->stride);
    return window;
}

INLINE Floats filtered(Filter f, const Window *window, int64_t c) {
    Floats sum = {0};
    for (int tap = 0; tap < window->count; tap++)
        sum += load(f.weights + tap * f.pitch + c) *
               load_some(f.dtype, window->rows[tap], c, f.channels - c);
    return sum;
}

void VARIANT(convolution_forward)(const Convolution *op, void *scratch) {
    const Filter f = filter_of(op, scratch);
#pragma omp parallel for firstprivate(f) if (f.tokens * f.channels > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < f.tokens; t++) {
        const Window window = window_back(op, t);
        void *out = dtype_at(f.dtype, op->out, t * f.channels);
        for (int64_t c = 0; c < f.channels; c += LANES) {
            Floats sum = filtered(f, &window, c);
            store_some(f.dtype, out, c, f.channels - c, sum * sigmoid(sum));
        }
    }
}

/* Takes a row of d_out back through the SiLU, and adds the token's part to the weights' sums. */
static void undo_activation(const Convolution *op, Filter f, int64_t t, float *sums) {
    const Window window = window_back(op, t);
    void *d_out = dtype_at(f.dtype, op->d_out, t * f.channels);
    for (int64_t c = 0; c < f.channels; c += LANES) {
        const int64_t left = f.channels - c;
        Floats sum = filtered(f, &window, c), s = sigmoid(sum);
        Floats d_sum = load_some(f.dtype, d_out, c, left) * s * (1.0f + sum * (1.0f - s));
        store_some(f.dtype, d_out, c, left, d_sum);
        for (int tap = 0; tap < window.count; tap++) {
            float *to = sums + tap * f.pitch + c;
            store(to, load(to) + d_sum * load_some(f.dtype, window.rows[tap], c, left));
        }
    }
}

static void write_weight_gradient(Gradient gradient, Filter f, const float *sums, int64_t parts) {
    for (int64_t i = 0; i < f.channels * f.taps; i++) {
        const int64_t c = i / f.taps, back = f.taps - 1 - i % f.taps;
        float sum = 0;
        for (int64_t part = 0; part < parts; part++)
            sum += sums[(part * f.taps + back) * f.pitch + c];
        gradient_set(gradient, i, sum);
    }
}

void VARIANT(convolution_backward)(const Convolution *op, void *scratch) {
    const Filter f = filter_of(op, scratch);
    const int64_t size = f.taps * f.pitch;
    const int64_t parts = f.tokens * f.channels > PARALLEL_ELEMENTS ? omp_get_max_threads() : 1;
    float *sums = (float *)scratch + size;
#pragma omp parallel for if (parts > 1)
    for (int64_t part = 0; part < parts; part++) {
        memset(sums + part * size, 0, (size_t)size * sizeof *sums);
        for (int64_t t = f.tokens * part / parts; t < f.tokens * (part + 1) / parts; t++)
            undo_activation(op, f, t, sums + part * size);
    }
    write_weight_gradient(op->d_weight, f, sums, parts);
#pragma omp parallel for firstprivate(f) if (parts > 1)
    for (int64_t t = 0; t < f.tokens; t++) {
        Window window = {.count = convolution_taps_ahead(op, t)};
        for (int ahead = 0; ahead < window.count; ahead++)
            window.rows[ahead] = dtype_at(f.dtype, op->d_out, (t + ahead) * f.channels);
        void *d_x = dtype_at(f.dtype, op->d_x, t * op->stride);
        for (int64_t c = 0; c < f.channels; c += LANES)
            store_some(f.dtype, d_x, c, f.channels - c, filtered(f, &window, c));
    }
}
