#include "kernels/cpu/vector/declarations.h"

static float amax_of(DType dtype, const void *in, int64_t count) {
    Floats most = {0};
    for (int64_t i = 0; i < count; i += LANES)
        most = larger((Floats)((Words)load_some(dtype, in, i, count - i) & 0x7FFFFFFFu), most);
    UNROLL
    for (int round = 1; round < LANES; round *= 2)
        most = larger(interleave_low(most, most), interleave_high(most, most));
    return most[0];
}

void VARIANT(group_amax)(const Compress *op) {
    const Compress own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > PARALLEL_ELEMENTS)
    for (int64_t index = 0; index < compress_runs(op); index++) {
        GroupRun run = compress_run(&own, index);
        if (run.count > 0)
            own.amaxes[run.entry] =
                amax_of(own.dtype, dtype_at(own.dtype, own.in, run.offset), run.count);
    }
}

/* quantize_code() on every lane. Adding the shifter leaves no bits below the units. */
INLINE Floats codes_of(int bits, float scale, Floats values) {
    const float half = quantize_half_range(bits), shifter = 12582912.0f;
    Floats ratio = larger(splat(-half), values / (scale == 0 ? 1 : scale));
    return (choose(ratio > half - 1, splat(half - 1), ratio) + shifter) - shifter;
}

static void compress_one(const Compress *op, GroupRun run) {
    const DType dtype = op->dtype;
    const int bits = op->bits;
    const void *in = dtype_at(dtype, op->in, run.offset);
    const Bf16 *mask = op->mask ? op->mask + run.offset : NULL;
    void *out = dtype_at(dtype, op->out, run.offset);
    const float scale =
        !bits ? 0
              : quantize_scale(dtype, bits,
                               op->amaxes ? op->amaxes[run.entry] : amax_of(dtype, in, run.count));
    for (int64_t i = 0; i < run.count; i += LANES) {
        Floats values = load_some(dtype, in, i, run.count - i);
        if (bits)
            values = codes_of(bits, scale, values) * scale;
        if (mask)
            values = choose(load_some(DTYPE_BF16, mask, i, run.count - i) == 0, splat(0), values);
        store_some(dtype, out, i, run.count - i, values);
    }
}

void VARIANT(compress)(const Compress *op) {
    const Compress own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > PARALLEL_ELEMENTS)
    for (int64_t index = 0; index < compress_runs(op); index++) {
        GroupRun run = compress_run(&own, index);
        if (run.count > 0)
            compress_one(&own, run);
    }
}
