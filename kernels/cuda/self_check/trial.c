#include "kernels/cuda/self_check/trial.h"

#include <assert.h>
#include <math.h>

#include "kernels/cuda/runtime.h"

void *trial_reserve(Trial *trial, MemoryKind kind, int64_t bytes) {
    void *pointer = NULL;
    device_fail(trial->device, cuda_allocate(trial->device, kind, bytes, &pointer));
    return pointer;
}

/* Rounds `values` in place, and also stores them as `dtype`. */
static void round_values(DType dtype, float *values, void *stored, int64_t count) {
    if (!dtype_is_fp8(dtype)) {
        dtype_from_floats(dtype, stored, values, count);
        dtype_to_floats(values, dtype, stored, count);
        return;
    }
    Fp8 *codes = stored;
    for (int64_t i = 0; i < count; i++) {
        codes[i] = fp8_from_float(dtype, values[i]);
        values[i] = fp8_to_float(dtype, codes[i]);
    }
}

Pair *trial_random_pair(Trial *trial, DType dtype, int64_t count, float scale) {
    assert(trial->pair_count < COUNT_OF(trial->pairs));
    Device *device = trial->device;
    Pair *pair = &trial->pairs[trial->pair_count++];
    int64_t bytes = count * dtype_size(dtype);
    *pair = (Pair){dtype, count, trial_reserve(trial, MEMORY_DEVICE, bytes),
                   trial_reserve(trial, MEMORY_DEVICE, 4 * count)};
    float *values = trial_reserve(trial, MEMORY_HOST, 4 * count + bytes);
    if (!values)
        return pair;
    uint64_t key = random_key(0, (uint64_t)trial->pair_count);
    for (int64_t i = 0; i < count; i++)
        values[i] = scale * (float)(2 * random_uniform(key, (uint64_t)i) - 1);
    round_values(dtype, values, values + count, count);
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_DEVICE, pair->reference, values, 4 * count});
    cuda_copy(device, STREAM_COMPUTE,
              &(Copy){COPY_TO_DEVICE, pair->checked, values + count, bytes});
    (void)device_wait_stream(device, STREAM_COMPUTE);
    cuda_release(device, MEMORY_HOST, values);
    return pair;
}

void trial_end(Trial *trial) {
    while (trial->pair_count > 0) {
        Pair *pair = &trial->pairs[--trial->pair_count];
        cuda_release(trial->device, MEMORY_DEVICE, pair->checked);
        cuda_release(trial->device, MEMORY_DEVICE, pair->reference);
    }
}

static double relative_error(const Result *result, const float *reference, const void *checked) {
    double difference = 0, norm = 0;
    for (int64_t row = 0; row < result->rows; row++)
        for (int64_t column = 0; column < result->columns; column++) {
            const int64_t i = result->first + row * result->stride + column;
            double value = dtype_get(result->pair->dtype, checked, i);
            difference += (value - reference[i]) * (value - reference[i]);
            norm += (double)reference[i] * reference[i];
        }
    return difference == 0 ? 0 : sqrt(difference / norm);
}

Status trial_compare(Trial *trial, const Result *result, double tolerance) {
    Device *device = trial->device;
    const Pair *pair = result->pair;
    int64_t count = pair->count, bytes = count * dtype_size(pair->dtype);
    device_fail(device, cuda_status(cudaGetLastError(), "launching a plain kernel"));
    float *host = trial_reserve(trial, MEMORY_HOST, 4 * count + bytes);
    if (!host)
        return device_check(device);
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_HOST, host, pair->reference, 4 * count});
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_HOST, host + count, pair->checked, bytes});
    Status status = device_wait_stream(device, STREAM_COMPUTE);
    double error = status == OK ? relative_error(result, host, host + count) : 0;
    if (!(error <= tolerance))
        status = fail(ERROR_DEVICE,
                      "differs from the plain kernel's by %.2g of its norm, where rounding "
                      "explains %.2g",
                      error, tolerance);
    cuda_release(device, MEMORY_HOST, host);
    return error_context(status, "%s", result->name);
}
