/* Ragged attention in a workspace so small that it is cut into pieces, which no tiny model's is. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#undef fail

#include "kernels/cuda/attention/attention_fused.h"

enum { ROWS = 4, LENGTH = 24, TOKENS = ROWS * LENGTH, HEADS = 4, KV_HEADS = 2, SIZE = 16 };
enum { WIDTH = (HEADS + 2 * KV_HEADS) * SIZE, WORKSPACE_BYTES = 4 << 20 };

typedef struct {
    int32_t starts[TOKENS], ends[TOKENS];
    Bf16 qkv[TOKENS * WIDTH], d_out[TOKENS * HEADS * SIZE];
    Bf16 out[TOKENS * HEADS * SIZE], d_qkv[TOKENS * WIDTH];
    float log_sum_exp[TOKENS * HEADS];
} Tensors;

/* Each row's documents have another length. */
static void fill(Tensors *t) {
    static const int32_t lengths[ROWS] = {5, 1, LENGTH, 17};
    memset(t, 0, sizeof *t);
    for (int i = 0; i < TOKENS; i++) {
        const int32_t length = lengths[i / LENGTH];
        t->starts[i] = i % LENGTH / length * length;
        t->ends[i] = (int32_t)min64(t->starts[i] + length, LENGTH);
    }
    for (int i = 0; i < COUNT_OF(t->qkv); i++)
        t->qkv[i] = bf16_from_float((float)random_uniform(1, (uint64_t)i) - 0.5f);
    for (int i = 0; i < COUNT_OF(t->d_out); i++)
        t->d_out[i] = bf16_from_float((float)random_uniform(2, (uint64_t)i) - 0.5f);
}

static AttentionShape shape_with_documents(void) {
    return attention_packed((AttentionShape){.dtype = DTYPE_BF16,
                                             .batch = ROWS,
                                             .seq_len = LENGTH,
                                             .heads = HEADS,
                                             .kv_heads = KV_HEADS,
                                             .head_size = SIZE,
                                             .has_documents = true});
}

/* Runs both passes, and returns how the backward pass was cut. */
static AttentionSplit attend_on(CudnnTarget target, AttentionShape shape, int64_t workspace_bytes,
                                Tensors *host) {
    Tensors *t;
    void *workspace;
    Cudnn *cudnn;
    FusedAttention fused;
    fill(host);
    assert_int_equal(cudaMalloc((void **)&t, sizeof *t), cudaSuccess);
    assert_int_equal(cudaMalloc(&workspace, (size_t)workspace_bytes), cudaSuccess);
    assert_int_equal(cudaMemcpyAsync(t, host, sizeof *t, cudaMemcpyHostToDevice, 0), cudaSuccess);
    assert_int_equal(cudnn_open(&target, &cudnn), OK);
    assert_int_equal(fused_attention_create(cudnn, &shape, false, workspace_bytes, &fused), OK);
    Attention op = {.shape = shape,
                    .out = t->out,
                    .log_sum_exp = t->log_sum_exp,
                    .d_out = t->d_out,
                    .documents = {t->starts, t->ends}};
    attention_point_into(&op, t->qkv, t->d_qkv);
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        assert_int_equal(fused_attention_run(&fused, pass, &op, workspace), OK);
    assert_int_equal(cudaMemcpyAsync(host, t, sizeof *t, cudaMemcpyDeviceToHost, 0), cudaSuccess);
    assert_int_equal(cudaFree(t), cudaSuccess); /* which waits */
    assert_int_equal(cudaFree(workspace), cudaSuccess);
    const AttentionSplit split = fused.splits[PASS_BACKWARD];
    fused_attention_destroy(&fused);
    cudnn_close(cudnn);
    return split;
}

static AttentionSplit attend(bool dense, int64_t workspace_bytes, Tensors *host) {
    return attend_on((CudnnTarget){.sm_version = 90, .dense = dense}, shape_with_documents(),
                     workspace_bytes, host);
}

static void ragged_pieces_of_any_size_give_the_bits_of_dense_rows(void **state) {
    (void)state;
    static Tensors wanted, got;
    assert_int_equal(attend(true, WORKSPACE_BYTES, &wanted).slots, 0);
    const AttentionShape shape = shape_with_documents();
    AttentionSplit split;
    assert_int_equal(fused_fit_ragged(&shape, PASS_BACKWARD, WORKSPACE_BYTES, &split), OK);
    do {
        const AttentionSplit taken =
            attend(false, fused_ragged_estimate(&split, PASS_BACKWARD), &got);
        assert_true(taken.slots > 0 && shapes_equal(&taken.piece, &split.piece));
        assert_memory_equal(&got, &wanted, sizeof got);
    } while (split_shrink(&split));
    /* Under the estimates' margin the forward pass is cut by heads too. */
    assert_int_equal(attend(false, MIB / 2, &got).piece.kv_heads, 1);
    assert_memory_equal(&got, &wanted, sizeof got);
}

static void examples_give_the_same_bits_with_the_padded_log_sum_exp_of_sm_80(void **state) {
    (void)state;
    static Tensors wanted, got;
    attend(true, WORKSPACE_BYTES, &wanted);
    AttentionShape shape = shape_with_documents();
    shape.longest_document = shape.most_documents = LENGTH;
    for (int sm_version = 80; sm_version <= 90; sm_version += 10)
        for (int64_t bytes = WORKSPACE_BYTES; bytes <= 32 * MIB; bytes *= 8) {
            const AttentionSplit taken =
                attend_on((CudnnTarget){.sm_version = sm_version}, shape, bytes, &got);
            assert_int_equal(taken.pads_log_sum_exp, sm_version == 80);
            assert_int_equal(taken.piece.batch > 1, bytes > WORKSPACE_BYTES);
            assert_memory_equal(&got, &wanted, sizeof got);
        }
}

int main(void) {
    setenv("TESSERA_SIM_CUDNN", "on", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ragged_pieces_of_any_size_give_the_bits_of_dense_rows),
        cmocka_unit_test(examples_give_the_same_bits_with_the_padded_log_sum_exp_of_sm_80)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
