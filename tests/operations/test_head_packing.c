#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens;
    HeadColumns row;
    bool accumulate;
} Case;

enum { MAX_HEADS = 32 };

/* The heads that one rank is sent, by whether they are KV heads. */
typedef struct {
    int64_t heads[2][MAX_HEADS], counts[2];
} RankHeads;

/* Deals the query heads out one by one, and gives the count of ranks that got any. */
static int deal(const HeadSplit *split, RankHeads ranks[MAX_HEADS]) {
    const int64_t group = split->heads / split->kv_heads;
    RankHeads *rank = ranks;
    for (int64_t head = 0; head < split->heads; head++) {
        if (head % group % split->bundle == 0) {
            rank += rank->counts[true] == split->rank_bundles;
            rank->heads[true][rank->counts[true]++] = head / group;
        }
        rank->heads[false][rank->counts[false]++] = head;
    }
    return (int)(rank - ranks) + 1;
}

/* Lists the element of the rows that each packed element is a copy of, and gives their count. */
static int64_t list_sources(const Case *size, double *sources) {
    const HeadColumns *row = &size->row;
    RankHeads ranks[MAX_HEADS] = {0};
    const RankHeads *end = ranks + deal(&row->split, ranks);
    int64_t count = 0;
    for (const RankHeads *rank = ranks; rank < end; rank++)
        for (int64_t t = 0; t < size->tokens; t++)
            for (int part = 0; part < row->part_count; part++)
                for (int64_t i = 0; i < rank->counts[row->by_kv_head[part]] * row->sizes[part];
                     i++) {
                    int64_t width = row->sizes[part],
                            head = rank->heads[row->by_kv_head[part]][i / width];
                    int64_t column = row->columns[part] + head * width + i % width;
                    sources[count++] = (double)(t * row->stride + column);
                }
    return count;
}

static void check_pack(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t elements = size->tokens * size->row.stride;
    double *sources = case_doubles(elements * MAX_HEADS);
    const int64_t count = list_sources(size, sources);
    Buffer *rows = buffer_random("rows", dtype, elements, 1, 1);
    Buffer *packed = buffer_new("packed", dtype, count, 1);
    for (int64_t i = 0; i < count; i++)
        expect(packed, i, rows->values[(int64_t)sources[i]], 0);
    run(queue_pack_heads,
        &(HeadPacking){dtype, size->tokens, size->row, rows->data, packed->data, false});
}

static void check_unpack(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t elements = size->tokens * size->row.stride;
    double *sources = case_doubles(elements * MAX_HEADS);
    const int64_t count = list_sources(size, sources);
    Buffer *rows = size->accumulate ? buffer_random("rows", dtype, elements, 1, 1)
                                    : buffer_new("rows", dtype, elements, 1);
    Buffer *packed = buffer_random("packed", dtype, count, 1, 1);
    double *sums = case_doubles(elements), *terms = case_doubles(elements);
    for (int64_t i = 0; i < count; i++) {
        sums[(int64_t)sources[i]] += packed->values[i];
        terms[(int64_t)sources[i]]++;
    }
    for (int64_t i = 0; i < elements; i++)
        if (terms[i] > 0)
            expect(rows, i, sums[i] + (size->accumulate ? rows->values[i] : 0),
                   sum_slack((int64_t)terms[i] + 1, terms[i] + 1));
    run(queue_unpack_heads,
        &(HeadPacking){dtype, size->tokens, size->row, rows->data, packed->data, size->accumulate});
}

static const Case cases[] = {
    /* Ranks of 5 and 4 query heads, with columns of no part between the queries and the keys. */
    {37, {{9, 3, 1, 5}, 139, 3, {0, 70, 88}, {6, 6, 17}, {false, true, true}}, false},
    /* Two ranks to a KV head, of 4 and 3 query heads. */
    {9, {{14, 2, 4, 1}, 2304, 3, {0, 1792, 2048}, {128, 128, 128}, {false, true, true}}, false},
    /* A gated delta layer's parts, on ranks of 6, 6 and 4 value heads. */
    {5, {{16, 4, 2, 3}, 336, 5, {0, 40, 80, 304, 320}, {10, 10, 7, 1, 1}, {true, true}}, true},
    {1, {{8, 4, 2, 2}, 3120, 2, {0, 2400}, {300, 180}, {false, true}}, true},
    {1, {{1, 1, 1, 1}, 1, 1, {0}, {1}, {false}}, false}};

static void pack_heads_gives_each_rank_its_heads_and_their_kv_heads(void **state) {
    (void)state;
    CHECK_CASES(check_pack, cases, PLACE_BOTH);
}

static void unpack_heads_sums_the_copies_of_each_head(void **state) {
    (void)state;
    CHECK_CASES(check_unpack, cases, PLACE_BOTH);
}

const Test head_packing_tests[] = {
    TEST(MODE_SMALL, pack_heads_gives_each_rank_its_heads_and_their_kv_heads),
    TEST(MODE_SMALL, unpack_heads_sums_the_copies_of_each_head),
    {0}};
