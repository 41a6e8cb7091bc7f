#include "engine/train/optimizers/newton_schulz.h"

/* X becomes a·X + (b·A + c·A²)·X, where A = X·Xᵀ. A tall matrix stands for its transpose. */
static const float factor_a = 3.4445f, factor_b = -4.7750f, factor_c = 2.0315f;

static void *take(Arena *arena, int64_t bytes) {
    return arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, bytes);
}

NewtonSchulz newton_schulz_lay_out(const MatrixExchange *exchange, Arena *arena) {
    NewtonSchulz scratch = {.device = arena->device};
    int64_t side = exchange->longest_short_side;
    scratch.product = take(arena, exchange->most_elements * (int64_t)sizeof(float));
    scratch.gram = take(arena, side * side * (int64_t)sizeof(Bf16));
    scratch.norm = take(arena, sizeof(Measures));
    return scratch;
}

/* An array's elements in one row, which every back end shares out well. */
static MuonMix mix_of(const Bf16 *x, Bf16 *out, int64_t count) {
    return (MuonMix){.rows = 1,
                     .columns = count,
                     .x = x,
                     .out = out,
                     .x_stride = count,
                     .out_stride = count,
                     .x_factor = 1};
}

/* x = x_factor · x + product_factor · the product. */
static void add_product(const NewtonSchulz *scratch, Bf16 *x, int64_t count, float x_factor,
                        float product_factor) {
    MuonMix op = mix_of(x, x, count);
    op.y = scratch->product;
    op.x_factor = x_factor;
    op.y_factor = product_factor;
    scratch->device->backend->muon_mix(scratch->device, &op);
}

/* Copies between a matrix in bands and one that is row-major. */
static void move_bands(Device *device, const OwnedMatrix *banded, Bf16 *whole, bool joins) {
    MatrixShape shape = banded->shape;
    for (int64_t column = 0; column < shape.columns; column += banded->band) {
        int64_t width = min64(banded->band, shape.columns - column);
        Bf16 *band = banded->values + column * shape.rows;
        device->backend->muon_mix(device, &(MuonMix){.rows = shape.rows,
                                                     .columns = width,
                                                     .x = joins ? band : whole + column,
                                                     .out = joins ? whole + column : band,
                                                     .x_stride = joins ? width : shape.columns,
                                                     .out_stride = joins ? shape.columns : width,
                                                     .x_factor = 1});
    }
}

static void normalize(const NewtonSchulz *scratch, const Bf16 *x, Bf16 *out, int64_t count) {
    Device *device = scratch->device;
    device->backend->zero(device, STREAM_COMPUTE, scratch->norm, sizeof *scratch->norm);
    device->backend->measure(device, &(Measure){DTYPE_BF16, count, x, scratch->norm});
    MuonMix op = mix_of(x, out, count);
    op.norm = scratch->norm;
    device->backend->muon_mix(device, &op);
}

static MatmulOperand operand(const Bf16 *data, int64_t stride, bool transposed) {
    return (MatmulOperand){data, DTYPE_BF16, stride, transposed, NULL};
}

static void multiply(Device *device, Matmul op) {
    op.c_stride = op.n;
    device->backend->matmul(device, &op);
}

static void iterate(const NewtonSchulz *scratch, Bf16 *x, MatrixShape shape) {
    Device *device = scratch->device;
    bool tall = shape.rows > shape.columns;
    int64_t side = min64(shape.rows, shape.columns), length = max64(shape.rows, shape.columns);
    MatmulOperand plain = operand(x, shape.columns, false),
                  turned = operand(x, shape.columns, true);
    MatmulOperand gram = operand(scratch->gram, side, false);

    multiply(device, (Matmul){side, side, length, tall ? turned : plain, tall ? plain : turned,
                              scratch->gram, .c_dtype = DTYPE_BF16});
    multiply(device,
             (Matmul){side, side, side, gram, gram, scratch->product, .c_dtype = DTYPE_F32});
    add_product(scratch, scratch->gram, side * side, factor_b, factor_c);
    multiply(device, (Matmul){shape.rows, shape.columns, side, tall ? plain : gram,
                              tall ? gram : plain, scratch->product, .c_dtype = DTYPE_F32});
    add_product(scratch, x, shape.rows * shape.columns, factor_a, 1);
}

/* Bands are joined and parted by way of the product's buffer. */
void newton_schulz_run(const NewtonSchulz *scratch, const OwnedMatrix *matrix) {
    Device *device = scratch->device;
    int64_t count = matrix->shape.rows * matrix->shape.columns;
    bool banded = matrix->band < matrix->shape.columns;
    Bf16 *x = matrix->values, *joined = banded ? (Bf16 *)scratch->product : x;
    if (banded)
        move_bands(device, matrix, joined, true);
    normalize(scratch, joined, x, count);
    for (int i = 0; i < NEWTON_SCHULZ_ITERATIONS; i++)
        iterate(scratch, x, matrix->shape);
    if (!banded)
        return;
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_ON_DEVICE, joined, x, count * (int64_t)sizeof *x});
    move_bands(device, matrix, joined, false);
}
