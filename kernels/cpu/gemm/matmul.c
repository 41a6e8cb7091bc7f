/* The matmul.
 *
 * A task owns a block of the result and runs the whole depth, so the number of threads does not
 * change a bit. It packs a block of b into the second-level cache and passes bands of a over it.
 * While one band is multiplied the next is fetched and packed, a slice at a time, so the
 * arithmetic hardly waits for memory, whatever a's layout and stride.
 */
#include <omp.h>

#include "kernels/cpu/gemm/declarations.h"
#include "kernels/cpu/gemm/pack.h"
#include "kernels/cpu/gemm/tile.h"

/* Sizes are in words. */
enum {
    BLOCK = 8192 * LANES, /* of b: about half of the cache that comes with such vectors */
    SHALLOW = 256,
    DEEP = PAIRED ? SHALLOW : 2 * SHALLOW,
    TASK_SUMS = 2112 * (BLOCK / (2 * SHALLOW)),
    GROUP = 3 * LANES,     /* whole tiles and whole vectors */
    TRANSPOSED_BAND = 96,  /* whole groups and whole cache lines */
    ROW_PITCH = DEEP + 16, /* so that rows do not share cache sets */
};

typedef struct {
    float a[2][TRANSPOSED_BAND * ROW_PITCH];
    float b[BLOCK / SHALLOW * (SHALLOW + 1)];
    float partial[TASK_SUMS]; /* sums over part of the depth, tile by tile */
} __attribute__((aligned(64))) Scratch;

/* A transposed a costs more to pack, so it meets more columns at a time. */
static int64_t pass_depth(const Matmul *op) {
    return op->a.transposed ? SHALLOW : DEEP;
}

static Panels b_panels(const Matmul *op, Scratch *scratch) {
    return (Panels){scratch->b, TILE_COLUMNS, (pass_depth(op) + 1) * TILE_COLUMNS};
}

int64_t VARIANT(matmul_scratch_bytes)(int threads) {
    return threads * (int64_t)sizeof(Scratch);
}

/* A task's part of the operands, over one part of the depth. */
typedef struct {
    const Matmul *op;
    View a, b, c;
    int64_t words;
    bool first, last;
} Pass;

static void pack_b(const Pass *pass, Scratch *scratch) {
    Panels panels = b_panels(pass->op, scratch);
    const int64_t columns = pass->c.columns, ahead = 8;
    if (pass->op->b.transposed) {
        pack_transposed(pass->b, columns, pass->words, panels);
        return;
    }
    for (int64_t word = 0; word < pass->words; word++, panels.data += TILE_COLUMNS) {
        View rows = view_from(pass->b, word * WORD, 0);
        for (Fetch fetch = fetch_corner(view_from(rows, ahead, 0), WORD, columns); fetch.rows > 0;)
            fetch_line(&fetch);
        pack_across(rows, columns, 1, panels);
    }
}

/* A band of a on its way to [TILE_ROWS, ROW_PITCH] or, if it is transposed, to groups of [depth,
 * GROUP]. It goes in slices of those rows. */
typedef struct {
    View from;
    float *to;
    bool transposed;
    int64_t left, slice;
    int64_t width; /* of the source, in elements */
} Band;

static int64_t band_rows(const Pass *pass) {
    return pass->op->a.transposed ? TRANSPOSED_BAND : TILE_ROWS;
}

static Band band_at(const Pass *pass, int64_t row, float *to, int64_t slices) {
    int64_t rows = min64(band_rows(pass), pass->c.rows - row);
    if (rows <= 0)
        return (Band){.from = pass->a};
    if (pass->op->a.transposed)
        return (Band){view_from(pass->a, 0, row),     to,  true, pass->words,
                      divide_up(pass->words, slices), rows};
    return (Band){view_from(pass->a, row, 0), to, false, TILE_ROWS, divide_up(TILE_ROWS, slices),
                  pass->words * WORD};
}

INLINE int64_t slice_rows(const Band *band) {
    return min64(band->slice, band->left) * (band->transposed ? WORD : 1);
}

static void pack_slice(Band *band) {
    int64_t count = min64(band->slice, band->left);
    if (band->transposed)
        pack_across(band->from, band->width, count, (Panels){band->to, GROUP, GROUP * ROW_PITCH});
    else
        pack_along(band->from, count, words_for(band->width), band->to, ROW_PITCH);
    band->from = view_from(band->from, slice_rows(band), 0);
    band->to += count * (band->transposed ? GROUP : ROW_PITCH);
    band->left -= count;
}

/* For tiles at the result's edges, and the rare bf16 result that accumulates. */
static void write_tile(const Matmul *op, View c, const float *sums) {
    for (int64_t r = 0; r < min64(TILE_ROWS, c.rows); r++)
        for (int64_t j = 0; j < min64(TILE_COLUMNS, c.columns); j += LANES) {
            int64_t at = r * c.stride + j;
            Floats value = load(sums + r * TILE_COLUMNS + j);
            if (op->accumulate)
                value += load_some(c.dtype, c.data, at, c.columns - j);
            store_some(c.dtype, c.data, at, c.columns - j, value);
        }
}

INLINE void multiply_tile(const Pass *pass, Tile tile, const int vectors, View c, float *partial) {
    if (pass->last)
        for (Fetch fetch = fetch_corner(c, TILE_ROWS, TILE_COLUMNS); fetch.rows > 0;)
            fetch_line(&fetch);
    TileSums sums;
    tile_sum(tile, TILE_ROWS, vectors, &sums);
    if (!pass->first)
        tile_add(&sums, partial, TILE_COLUMNS);
    bool whole =
        vectors == TILE_VECTORS && pass->last && c.rows >= TILE_ROWS && c.columns >= TILE_COLUMNS;
    if (whole && c.dtype == DTYPE_F32) {
        if (pass->op->accumulate)
            tile_add(&sums, c.data, c.stride);
        tile_store(&sums, c.data, c.stride);
    } else if (whole && !pass->op->accumulate) {
        EACH_SUM (&sums, r, v)
            if (v % 2 == 0)
                store_two_rounded((Bf16 *)c.data + r * c.stride + v * LANES, sums.at[r][v],
                                  sums.at[r][v + 1]);
    } else {
        tile_store(&sums, partial, TILE_COLUMNS);
        if (pass->last)
            write_tile(pass->op, c, partial);
    }
}

INLINE void multiply_vectors(const Pass *pass, const float *strip, const float *panel, Fetch *fetch,
                             const int vectors, View c, float *partial) {
    if (pass->op->a.transposed)
        multiply_tile(pass, (Tile){strip, panel, 1, GROUP, pass->words, fetch, partial}, vectors, c,
                      partial);
    else
        multiply_tile(pass, (Tile){strip, panel, ROW_PITCH, 1, pass->words, fetch, partial},
                      vectors, c, partial);
}

static __attribute__((noinline)) void multiply(const Pass *pass, const float *strip,
                                               const float *panel, Fetch *fetch, const View *c,
                                               float *partial) {
    if (c->columns > TILE_COLUMNS / 2)
        multiply_vectors(pass, strip, panel, fetch, TILE_VECTORS, *c, partial);
    else
        multiply_vectors(pass, strip, panel, fetch, TILE_VECTORS / 2, *c, partial);
}

static void multiply_strip(const Pass *pass, int64_t row, const float *strip, Band *next,
                           Scratch *scratch) {
    Fetch fetch = fetch_corner(next->from, slice_rows(next), next->width);
    const Panels panels = b_panels(pass->op, scratch);
    float *partial = scratch->partial;
    if (!(pass->first && pass->last))
        partial += row * round_up(pass->c.columns, TILE_COLUMNS);
    for (int64_t column = 0; column < pass->c.columns; column += TILE_COLUMNS) {
        View c = view_from(pass->c, row, column);
        multiply(pass, strip, panels.data + column / TILE_COLUMNS * panels.pitch, &fetch, &c,
                 partial + column * TILE_ROWS);
    }
    pack_slice(next);
}

static void run_pass(const Pass *pass, Scratch *scratch) {
    const int64_t band = band_rows(pass);

    pack_b(pass, scratch);
    Band next = band_at(pass, 0, scratch->a[0], 1);
    pack_slice(&next);
    for (int64_t first = 0, turn = 0; first < pass->c.rows; first += band, turn = !turn) {
        next = band_at(pass, first + band, scratch->a[!turn], band / TILE_ROWS);
        for (int64_t r = 0; r < min64(band, pass->c.rows - first); r += TILE_ROWS)
            multiply_strip(pass, first + r,
                           scratch->a[turn] + r / GROUP * GROUP * ROW_PITCH + r % GROUP, &next,
                           scratch);
    }
}

typedef struct {
    int64_t first, count;
} Range;

/* Part `index` of `parts` nearly equal ones that start at multiples of `unit`. */
static Range part_of(int64_t size, int64_t unit, int64_t parts, int64_t index) {
    int64_t units = divide_up(size, unit), first = units * index / parts * unit;
    return (Range){first, min64(units * (index + 1) / parts * unit, size) - first};
}

/* `outer` is an operand's rows of the result, or its columns. */
static View operand_part(View whole, bool depth_is_rows, Range outer, Range depth) {
    Range rows = depth_is_rows ? depth : outer, columns = depth_is_rows ? outer : depth;
    View part = view_from(whole, rows.first, columns.first);
    part.rows = rows.count;
    return part;
}

static View result_part(const Matmul *op, Range rows, Range columns) {
    View whole = {.dtype = op->c_dtype, .data = op->c, .stride = op->c_stride};
    View part = view_from(whole, rows.first, columns.first);
    part.rows = rows.count, part.columns = columns.count;
    return part;
}

/* With no depth, the result is zeros. */
static void run_task(const Matmul *op, Range rows, Range columns, Scratch *scratch) {
    const bool a_across = op->a.transposed, b_across = !op->b.transposed;
    View a = {op->a.dtype, (void *)op->a.data, op->a.stride, 0, a_across ? op->m : op->k, false};
    View b = {op->b.dtype, (void *)op->b.data, op->b.stride, 0, b_across ? op->n : op->k, false};
    View c = result_part(op, rows, columns);
    for (int64_t r = 0; op->k == 0 && r < c.rows; r++)
        memset(view_from(c, r, 0).data, 0, (size_t)(c.columns * dtype_size(c.dtype)));
    const int64_t passes = divide_up(op->k, pass_depth(op) * WORD);
    for (int64_t i = 0; i < passes; i++) {
        Range depth = part_of(op->k, 16 * WORD, passes, i);
        run_pass(&(Pass){op, operand_part(a, a_across, rows, depth),
                         operand_part(b, b_across, columns, depth), c, words_for(depth.count),
                         i == 0, i == passes - 1},
                 scratch);
    }
}

/* A result in `down` by `across` tasks. */
typedef struct {
    int64_t down, across;
} Cut;

/* The fewest tasks whose blocks fit the scratch. */
static Cut coarsest_cut(const Matmul *op) {
    const int64_t widest = BLOCK / pass_depth(op);
    const bool has_partial_sums = op->k > pass_depth(op) * WORD;
    return (Cut){has_partial_sums ? divide_up(op->m, TASK_SUMS / widest) : 1,
                 divide_up(op->n, widest)};
}

static void cut_longer_side(const Matmul *op, Cut *cut) {
    ++*(op->m / cut->down >= op->n / cut->across ? &cut->down : &cut->across);
}

static void add_bias(View c, const void *bias) {
    for (int64_t r = 0; r < c.rows; r++)
        for (int64_t j = 0; j < c.columns; j += LANES)
            store_some(c.dtype, c.data, r * c.stride + j, c.columns - j,
                       load_some(c.dtype, c.data, r * c.stride + j, c.columns - j) +
                           load_some(c.dtype, bias, j, c.columns - j));
}

/* Shares the tasks among the team that calls it. A thread that finds none left goes on at once. */
static void run_tasks(const Matmul *op, const void *bias, Cut cut, Scratch *scratches) {
    /* Widths differ more than heights, so tasks of one width run side by side. */
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < cut.down * cut.across; task++) {
        Range rows = part_of(op->m, op->a.transposed ? CACHE_LINE / 2 : TILE_ROWS, cut.down,
                             task % cut.down);
        Range columns = part_of(op->n, TILE_COLUMNS, cut.across, task / cut.down);
        if (rows.count <= 0 || columns.count <= 0)
            continue;
        run_task(op, rows, columns, scratches + omp_get_thread_num());
        if (bias)
            add_bias(result_part(op, rows, columns), dtype_at(op->c_dtype, bias, columns.first));
    }
}

static int threads_for(int64_t products) {
    return products < 64 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
}

void VARIANT(matmul)(const Matmul *op, void *scratch) {
    const int threads = threads_for(op->m * op->n * op->k);
    Cut cut = coarsest_cut(op);
    /* Until the threads get equal shares or the tasks are many. */
    while (cut.down * cut.across % threads != 0 && cut.down * cut.across < 8 * threads)
        cut_longer_side(op, &cut);
#pragma omp parallel if (threads > 1)
    run_tasks(op, NULL, cut, scratch);
}

/* Every cut packs an operand once more, so a group is cut only where it would otherwise be more
 * than half of a thread's share of the rows that are left. The last groups thus come in small
 * tasks, and the threads end together. */
void VARIANT(grouped_matmul)(const GroupedMatmul *op, void *scratch) {
    const Matmul *all = &op->matmul;
    const int64_t total = row_groups_total(op->groups);
    const int threads =
        threads_for((total + op->groups.count) * all->n * (all->a.transposed ? all->m : all->k));
#pragma omp parallel if (threads > 1)
    for (int64_t group = 0, first = 0; group < op->groups.count;
         first += op->groups.sizes[group++]) {
        const int64_t rows = op->groups.sizes[group];
        if (!grouped_matmul_writes(op, group))
            continue;
        const Matmul part = grouped_matmul_part(op, group, first);
        Cut cut = coarsest_cut(&part);
        while (threads > 1 && cut.down * cut.across * (total - first) < 2 * threads * rows)
            cut_longer_side(&part, &cut);
        run_tasks(&part, grouped_matmul_bias(op, group), cut, scratch);
    }
}
