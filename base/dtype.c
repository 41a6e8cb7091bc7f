#include "base/dtype.h"

#include <assert.h>

const char *dtype_name(DType dtype) {
    static const char *const names[] = {"fp32", "bf16", "fp16", "fp64", "e4m3", "e5m2"};
    return names[dtype];
}

/* Runs of a fixed length, which compilers turn into vectors. */
enum { RUN = 32 };

static void widen_run(float *out, const void *in) {
    Bf16 run[RUN];
    memcpy(run, in, sizeof run);
    for (int i = 0; i < RUN; i++)
        out[i] = bf16_to_float(run[i]);
}

static void narrow_run(void *out, const float *in) {
    Bf16 run[RUN];
    for (int i = 0; i < RUN; i++)
        run[i] = bf16_from_float(in[i]);
    memcpy(out, run, sizeof run);
}

void dtype_to_floats(float *out, DType dtype, const void *in, int64_t count) {
    assert(!dtype_is_fp8(dtype));
    if (dtype == DTYPE_F32) {
        memcpy(out, in, (size_t)count * sizeof *out);
        return;
    }
    int64_t i = 0;
    for (; dtype == DTYPE_BF16 && i + RUN <= count; i += RUN)
        widen_run(out + i, (const char *)in + 2 * i);
    for (; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, (const char *)in + 2 * i, sizeof bits);
        out[i] = dtype == DTYPE_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
    }
}

void dtype_from_floats(DType dtype, void *out, const float *in, int64_t count) {
    assert(!dtype_is_fp8(dtype));
    if (dtype == DTYPE_F32) {
        memcpy(out, in, (size_t)count * sizeof *in);
        return;
    }
    int64_t i = 0;
    for (; dtype == DTYPE_BF16 && i + RUN <= count; i += RUN)
        narrow_run((char *)out + 2 * i, in + i);
    for (; i < count; i++) {
        uint16_t bits = dtype == DTYPE_BF16 ? bf16_from_float(in[i]) : f16_from_float(in[i]);
        memcpy((char *)out + 2 * i, &bits, sizeof bits);
    }
}
