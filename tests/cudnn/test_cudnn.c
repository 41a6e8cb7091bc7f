/* test_cudnn SM [--compile]
 *
 * Builds real cuDNN plans for a GPU of that architecture which is not there, and audits them. That
 * shows support, workspace and addressing. Only a GPU shows that the numbers are right. A few
 * plans' kernels are compiled, or with --compile those of all. Of the long lists of shapes it takes
 * a seeded sample, as tests/sample.h says; --compile takes them all. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own */

#include "base/log.h"
#include "base/memory.h"
#include "models/config/config_json.h"
#include "models/config/presets.h"
#include "tests/cudnn/audit.h"
#include "tests/cudnn/gpus.h"
#include "tests/cudnn/recorder.h"
#include "tests/cudnn/sizes.h"
#include "tests/sample.h"

static const Gpu *gpu;
static Cudnn *cudnn;
static bool compiles_all;

enum { DOCUMENTS = 1, WINDOW = 2, DROPOUT = 4, DETERMINISTIC = 8, FEATURE_SETS = 16 };

static int64_t cases_met; /* by the running test */

/* Whether to run the next case of a list. */
static bool takes_one_in(int count, const char *list) {
    return compiles_all || sample_takes(list, cases_met++, count);
}

static AttentionShape with_features(AttentionShape shape, int features) {
    shape.has_documents = features & DOCUMENTS;
    shape.window = features & WINDOW ? shape.seq_len / 2 : 0;
    shape.dropout = features & DROPOUT ? 0.1f : 0;
    return shape;
}

/* Some words of the reason for which this architecture refuses a backward pass, or NULL. These are
 * the refusals that docs/gpu.md lists, for lengths that are a multiple of 4. */
static const char *known_refusal(const AttentionShape *shape, bool deterministic) {
    const int64_t group = shape->heads / shape->kv_heads, length = round_up(shape->seq_len, 128);
    const int64_t scores = group * length * length;
    const bool is_sm_100 = gpu->sm_version == 100;
    const bool is_latent = shape->head_size == 192 && shape->value_size == 128 &&
                           !(deterministic && shape->has_documents && shape->dropout == 0);
    const int64_t widest = gpu->sm_version == 90 ? 256 : is_sm_100 && is_latent ? 192 : 128;
    if (shape->most_documents && gpu->sm_version == 120)
        return "ragged examples need";
    if (shape->most_documents && deterministic &&
        (gpu->sm_version < 90 || (is_sm_100 && shape->soft_cap > 0)))
        return "Deterministic algorithm is not supported";
    if (shape->head_size > widest)
        return "hidden_dim";
    if (is_sm_100 && shape->dropout > 0 && deterministic)
        return "Deterministic algorithm is not supported";
    if (shape->most_documents)
        return NULL;
    int64_t score_bytes = is_sm_100 && shape->dropout > 0 ? scores / 8 : 0;
    if (deterministic && (!is_sm_100 || shape->has_documents || shape->soft_cap > 0))
        score_bytes = 2 * scores;
    return score_bytes >= FUSED_WORKSPACE_LIMIT ? "needs a workspace" : NULL;
}

/* Where docs/gpu.md promises it. With dropout sm_100's is ragged only if its masks happen to fit.
 */
static void check_route(const FusedAttention *fused, AttentionPass pass, bool deterministic) {
    const AttentionShape *shape = &fused->splits[pass].whole;
    if (shape->most_documents) {
        assert_int_equal(fused->splits[pass].slots, shape->most_documents);
        assert_int_equal(fused->splits[pass].pads_log_sum_exp, gpu->sm_version < 90);
        return;
    }
    if (gpu->sm_version == 100 && shape->dropout > 0)
        return;
    const bool ragged = shape->has_documents && (gpu->sm_version == 90 || gpu->sm_version == 100) &&
                        shape->head_size % 16 == 0 &&
                        !(deterministic && (pass == PASS_BACKWARD || shape->dropout > 0));
    if (ragged != (fused->splits[pass].slots > 0))
        require(
            fail(ERROR_DEVICE, "a pass is %s: %s", ragged ? "dense" : "ragged", fused->why_dense));
    assert_true(ragged || !shape->has_documents || fused->why_dense[0]);
}

/* With documents the larger route's need is reserved, and the other may fit more heads in that. */
static int64_t bytes_of_one_key_head(const AttentionShape *shape, bool deterministic) {
    AttentionSplit split;
    require(fused_fit_ragged(shape, PASS_BACKWARD, 0, &split));
    return fused_seed_bytes(shape) + max64(fused_ragged_estimate(&split, PASS_BACKWARD),
                                           fused_backward_estimate(&split.piece, deterministic));
}

static Status in_context(Status status, const AttentionShape *shape, bool deterministic) {
    return error_context(status, "%d x %d, %d heads on %d of size %d, window %d, dropout %g%s%s",
                         (int)shape->batch, (int)shape->seq_len, (int)shape->heads,
                         (int)shape->kv_heads, (int)shape->head_size, (int)shape->window,
                         shape->dropout, shape->has_documents ? ", documents" : "",
                         deterministic ? ", deterministic" : "");
}

/* Both passes must have plans in the workspace that is reserved, within the estimate, unless the
 * refusal is a known one. Returns the backward pass's pieces, or 0 if it is refused. */
static int64_t check_shape(const AttentionShape *shape, bool deterministic) {
    int64_t bytes;
    FusedAttention fused;
    require(
        in_context(fused_attention_workspace(shape, deterministic, &bytes), shape, deterministic));
    Status status = in_context(fused_attention_create(cudnn, shape, deterministic, bytes, &fused),
                               shape, deterministic);
    const char *refusal = known_refusal(shape, deterministic);
    if (refusal && status != OK && strstr(error_message(), refusal))
        return 0;
    require(status);
    assert_null(refusal);
    const AttentionSplit *split = &fused.splits[PASS_BACKWARD];
    assert_true(fused.workspace_bytes[PASS_BACKWARD] <=
                (split->slots > 0 ? bytes : fused_backward_estimate(&split->piece, deterministic)));
    assert_true(bytes - fused_seed_bytes(shape) <= FUSED_WORKSPACE_TARGET ||
                split->piece.kv_heads == 1 ||
                (shape->has_documents && bytes <= bytes_of_one_key_head(shape, deterministic)));
    if (shape->dropout > 0)
        assert_true(shapes_equal(&fused.splits[PASS_FORWARD].piece, &split->piece));
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++) {
        check_route(&fused, pass, deterministic);
        audit_pass(&fused, pass, bytes);
    }
    int64_t pieces = split_count(split);
    fused_attention_destroy(&fused);
    return pieces;
}

static void check_features(AttentionShape shape, int features) {
    shape = with_features(shape, features);
    check_shape(&shape, features & DETERMINISTIC);
}

/* Not sampled, so that every line of the graphs runs with any seed. */
static void each_feature_has_plans(void **state) {
    (void)state;
    static const int features[] = {WINDOW, DROPOUT, DETERMINISTIC, DOCUMENTS,
                                   DOCUMENTS | WINDOW | DETERMINISTIC};
    for (int i = 0; i < COUNT_OF(features); i++)
        check_features(PACKED_SHAPE(DTYPE_BF16, 2, 1024, 12, 2, 128, 0, 0, false), features[i]);
    check_features(PACKED_SHAPE(DTYPE_F16, 2, 1024, 12, 2, 128, 0, 0, false), DOCUMENTS);
}

static void the_kernels_of_each_feature_compile(void **state) {
    (void)state;
    static const struct {
        AttentionShape shape;
        int features;
    } cases[] = {
        {SIZES(DTYPE_BF16, 2, 1024, 12, 2, 128, 0, 0, false), 0},
        {SIZES(DTYPE_BF16, 2, 4096, 32, 8, 128, 0, 0, false), DOCUMENTS},
        {SIZES(DTYPE_BF16, 2, 1000, 12, 12, 64, 0, 0, false), DOCUMENTS | WINDOW | DROPOUT},
        {SIZES(DTYPE_BF16, 2, 2048, 9, 3, 64, 0, 0, false), DOCUMENTS | DETERMINISTIC}};
    recorder_set_compiling(true);
    for (int i = 0; i < COUNT_OF(cases); i++)
        if (takes_one_in(COUNT_OF(cases), __func__))
            check_features(attention_packed(cases[i].shape), cases[i].features);
}

typedef struct {
    const char *name;
    AttentionShape shape;
    int64_t pieces[2]; /* of the backward pass: ordinary, deterministic */
} Model;

static const Model MODELS[] = {
    {"tiny", SIZES(DTYPE_BF16, 16, 128, 4, 2, 32, 0, 0, false), {1, 1}},
    {"llama-40m", SIZES(DTYPE_BF16, 8, 512, 8, 4, 64, 0, 0, false), {1, 1}},
    {"Qwen2.5-1.5B", SIZES(DTYPE_BF16, 16, 1024, 12, 2, 128, 0, 0, false), {1, 2}},
    {"Llama 3 1B", SIZES(DTYPE_BF16, 4, 4096, 32, 8, 64, 0, 0, false), {1, 16}},
    {"Llama 3 8B", SIZES(DTYPE_BF16, 2, 8192, 32, 8, 128, 0, 0, false), {2, 16}},
    {"Llama 3 70B", SIZES(DTYPE_BF16, 1, 8192, 64, 8, 128, 0, 0, false), {2, 8}},
    {"Mistral 7B, windowed", SIZES(DTYPE_BF16, 2, 8192, 32, 8, 128, 4096, 0, false), {2, 16}},
    {"GPT-2, with dropout", SIZES(DTYPE_BF16, 128, 1024, 12, 12, 64, 0, 0.1f, false), {2, 8}},
    {"no GQA, odd sizes", SIZES(DTYPE_BF16, 3, 1001, 4, 4, 80, 0, 0, false), {1, 1}},
    {"Qwen2.5-7B, long", SIZES(DTYPE_BF16, 1, 65536, 28, 4, 128, 0, 0, false), {4, 4}},
    {"the self-check of 70B", SIZES(DTYPE_BF16, 1, 256, 8, 1, 128, 0, 0, false), {1, 1}},
    {"gpu-check.sh's long case", SIZES(DTYPE_BF16, 2, 8192, 4, 2, 64, 0, 0, false), {1, 4}},
    {"past 2^31 elements", SIZES(DTYPE_BF16, 96, 4096, 32, 8, 128, 0, 0, false), {48, 384}},
    {"Mistral 7B, packed", SIZES(DTYPE_BF16, 2, 8192, 32, 8, 128, 4096, 0, true), {2, 16}},
    {"odd sizes, packed", SIZES(DTYPE_BF16, 1, 1004, 3, 3, 64, 0, 0, true), {1, 1}},
    {"GPT-2, packed", SIZES(DTYPE_BF16, 128, 1000, 12, 12, 64, 0, 0.1f, true), {2, 8}},
};

static void models_are_cut_into_pieces_that_cover_each_head_once(void **state) {
    (void)state;
    for (const Model *model = MODELS; model < MODELS + COUNT_OF(MODELS); model++)
        for (int deterministic = 0; deterministic < 2; deterministic++) {
            if (!takes_one_in(3, __func__))
                continue;
            const AttentionShape shape = attention_packed(model->shape);
            int64_t pieces = check_shape(&shape, deterministic);
            if (pieces != model->pieces[deterministic] &&
                !known_refusal(&model->shape, deterministic))
                require(fail(ERROR_DEVICE, "%s has %d pieces", model->name, (int)pieces));
        }
}

/* One sequence of the preset's full length. */
static AttentionShape preset_shape(const char *name) {
    ModelConfig config;
    json_t *json = model_preset(name);
    require(model_config_from_json(json, &config));
    json_decref(json);
    return attention_packed((AttentionShape){.dtype = DTYPE_BF16,
                                             .batch = 1,
                                             .seq_len = config.max_positions,
                                             .heads = config.heads,
                                             .kv_heads = config.kv_heads,
                                             .head_size = config.head_size});
}

static void for_each_preset(void (*check)(AttentionShape shape), int64_t longest) {
    Path names = model_preset_names();
    AttentionShape *seen = NULL;
    int count = 0;
    for (char *rest = NULL, *name = strtok_r(names.text, ", ", &rest); name;
         name = strtok_r(NULL, ", ", &rest)) {
        AttentionShape shape = preset_shape(name);
        shape.seq_len = min64(shape.seq_len, longest);
        /* cuDNN cannot address a longer one, which is left to the plain kernel. */
        while (shape.seq_len * (shape.heads + 2 * shape.kv_heads) * shape.head_size > INT32_MAX)
            shape.seq_len /= 2;
        bool repeated = false;
        for (int i = 0; i < count; i++)
            repeated |= shapes_equal(&seen[i], &shape);
        if (repeated)
            continue;
        APPEND(seen, count) = shape;
        check(shape);
    }
    free(seen);
    assert_true(count > 10);
}

static void check_every_feature_set(AttentionShape shape) {
    for (int features = 0; features < FEATURE_SETS; features++)
        if (takes_one_in(FEATURE_SETS, __func__))
            check_features(shape, features);
}

static void every_preset_has_plans_with_any_features(void **state) {
    (void)state;
    for_each_preset(check_every_feature_set, 4096);
}

static void check_if_long(AttentionShape shape) {
    for (int features = 0; shape.seq_len > 4096 && features <= DETERMINISTIC; features += DROPOUT)
        if (takes_one_in(6, __func__))
            check_features(shape, features | DOCUMENTS);
}

static void long_presets_fit_the_workspace_that_is_reserved(void **state) {
    (void)state;
    for_each_preset(check_if_long, 65536);
}

static int64_t pick(uint64_t key, int what, const int64_t *choices, int count) {
    return choices[random_bits(key, (uint64_t)what) % (uint64_t)count];
}

static void the_estimate_bounds_the_workspace_of_any_heads_and_length(void **state) {
    (void)state;
    static const int64_t batches[] = {1, 2, 5, 64}, groups[] = {1, 2, 3, 7, 12, 16, 32};
    static const int64_t sizes[] = {8, 24, 64, 64, 80, 96, 120, 128, 128, 192, 256};
    static const int64_t lengths[] = {4, 36, 128, 132, 256, 1000, 2052, 6000, 20000};
    for (uint64_t i = 0; i < 100; i++) {
        const uint64_t key = random_key((uint64_t)gpu->sm_version, i);
        AttentionShape shape = {.dtype = DTYPE_BF16,
                                .batch = pick(key, 0, batches, COUNT_OF(batches)),
                                .seq_len = pick(key, 1, lengths, COUNT_OF(lengths)),
                                .kv_heads = 1 + (int64_t)i % 3,
                                .head_size = pick(key, 2, sizes, COUNT_OF(sizes))};
        shape.heads = shape.kv_heads * pick(key, 3, groups, COUNT_OF(groups));
        if (takes_one_in(10, __func__))
            check_features(attention_packed(shape), (int)(i % FEATURE_SETS));
    }
}

static void a_short_check_is_cut_as_its_run_is_and_fits_the_same_workspace(void **state) {
    (void)state;
    const AttentionShape runs[] = {PACKED_SHAPE(DTYPE_BF16, 1, 256, 12, 1, 128, 0, 0, false),
                                   PACKED_SHAPE(DTYPE_BF16, 4, 8192, 16, 1, 128, 0, 0, true),
                                   PACKED_SHAPE(DTYPE_BF16, 2, 8192, 128, 8, 128, 0, 0.1f, false),
                                   PACKED_SHAPE(DTYPE_BF16, 9, 1024, 12, 2, 128, 0, 0, false)};
    for (const AttentionShape *run = runs; run < runs + COUNT_OF(runs); run++) {
        int64_t bytes;
        FusedAttention model, check;
        AttentionShape shape = *run;
        shape.batch = min64(shape.batch, 2), shape.seq_len = 256;
        require(fused_attention_workspace(run, false, &bytes));
        require(fused_attention_create(cudnn, run, false, bytes, &model));
        require(fused_attention_create_like(cudnn, &model, &shape, false, bytes, &check));
        for (AttentionPass pass = 0; pass < PASS_COUNT; pass++) {
            const AttentionShape *piece = &model.splits[pass].piece;
            assert_int_equal(check.splits[pass].piece.heads, piece->heads);
            assert_int_equal(check.splits[pass].piece.batch, min64(piece->batch, shape.batch));
            audit_pass(&check, pass, bytes);
        }
        fused_attention_destroy(&model);
        fused_attention_destroy(&check);
    }
}

static void check_forward(AttentionShape shape) {
    if (!takes_one_in(3, __func__))
        return;
    FusedAttention fused;
    shape.has_documents = true;
    const int64_t bytes = max64(MIB, fused_forward_workspace(&shape));
    require(in_context(fused_attention_create_forward(cudnn, &shape, true, bytes, &fused), &shape,
                       true));
    check_route(&fused, PASS_FORWARD, true);
    audit_pass(&fused, PASS_FORWARD, bytes);
    fused_attention_destroy(&fused);
}

static void every_preset_has_a_forward_plan_for_evaluation(void **state) {
    (void)state;
    for_each_preset(check_forward, 65536);
}

static void dropout_is_in_sixteenths_on_sm_100_alone_and_scaled_to_match(void **state) {
    (void)state;
    static const float rates[][2] = {
        {0.1f, 0.125f}, {0.25f, 0.25f}, {0.01f, 0.0625f}, {0.99f, 0.9375f}};
    for (int i = 0; i < COUNT_OF(rates); i++) {
        const AttentionShape shape =
            PACKED_SHAPE(DTYPE_BF16, 2, 256, 4, 4, 64, 0, rates[i][0], false);
        FusedAttention fused;
        require(fused_attention_create(cudnn, &shape, false, GIB, &fused));
        for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
            assert_true((float)audit_pass(&fused, pass, GIB) ==
                        1 - rates[i][gpu->sm_version == 100]);
        fused_attention_destroy(&fused);
    }
}

static void plans_take_separate_buffers_and_any_scale(void **state) {
    (void)state;
    AttentionShape shape = PACKED_SHAPE(DTYPE_BF16, 2, 8192, 32, 8, 128, 0, 0, false);
    shape.scale = 0.3;
    shape.q_stride = shape.heads * shape.head_size;
    shape.kv_stride = shape.kv_heads * shape.head_size + 8;
    check_features(shape, 0);
    check_features(shape, DOCUMENTS | DETERMINISTIC);
    shape.kv_stride += 4;
    assert_int_equal(fused_attention_check(&shape), ERROR_INPUT);
    assert_non_null(strstr(error_message(), "row strides"));
}

/* The heads of Gemma 2 27B and 9B, DeepSeek-V3, and Gemma 4's global layers. */
static void plans_take_a_soft_cap_and_values_of_another_size(void **state) {
    (void)state;
    static const AttentionShape shapes[] = {
        {.heads = 32, .kv_heads = 16, .head_size = 128, .soft_cap = 50},
        {.heads = 16, .kv_heads = 8, .head_size = 256, .soft_cap = 50},
        {.heads = 16, .kv_heads = 16, .head_size = 192, .value_size = 128},
        {.heads = 8, .kv_heads = 2, .head_size = 512}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        AttentionShape shape = shapes[i];
        shape.dtype = DTYPE_BF16, shape.batch = 2, shape.seq_len = 2048;
        shape = attention_packed(shape);
        check_features(shape, 0);
        for (int features = 1; features < FEATURE_SETS; features++)
            if (takes_one_in(FEATURE_SETS, __func__))
                check_features(shape, features);
    }
}

static AttentionShape row_of_examples(AttentionShape shape, int64_t documents, int64_t longest) {
    shape.dtype = DTYPE_BF16, shape.batch = 1, shape.seq_len = documents * longest;
    shape.has_documents = true, shape.longest_document = longest;
    shape.most_documents = documents + divide_up(documents, 16);
    return attention_packed(shape);
}

/* BERT-large in both phases, and pairs of answers for Mistral 7B and Gemma 2 27B. */
static void rows_of_examples_have_a_ragged_sequence_for_each_document(void **state) {
    (void)state;
    const AttentionShape bert = {
        .heads = 16, .kv_heads = 16, .head_size = 64, .mask = ATTENTION_BIDIRECTIONAL};
    const AttentionShape mistral = {.heads = 32, .kv_heads = 8, .head_size = 128, .window = 1024};
    const AttentionShape gemma = {.heads = 32, .kv_heads = 16, .head_size = 128, .soft_cap = 50};
    AttentionShape shapes[] = {row_of_examples(bert, 64, 512),  row_of_examples(bert, 256, 128),
                               row_of_examples(bert, 8, 100),   row_of_examples(mistral, 8, 2048),
                               row_of_examples(gemma, 4, 1000), row_of_examples(bert, 4, 256)};
    shapes[0].dropout = shapes[1].dropout = 0.1f;
    shapes[5].soft_cap = 50;
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        check_shape(&shapes[i], false);
        if (takes_one_in(3, __func__))
            check_shape(&shapes[i], true);
    }
}

/* The self-check has six documents, where a micro-batch of one pair has three. */
static void a_check_of_more_documents_than_its_run_has_fits_the_same_workspace(void **state) {
    (void)state;
    const AttentionShape run =
        row_of_examples((AttentionShape){.heads = 32, .kv_heads = 8, .head_size = 128}, 2, 256);
    if (known_refusal(&run, false))
        return;
    AttentionShape shape = run;
    shape.seq_len = 256, shape.most_documents = 6;
    int64_t bytes;
    FusedAttention model, check;
    require(fused_attention_workspace(&run, false, &bytes));
    require(fused_attention_create(cudnn, &run, false, bytes, &model));
    require(fused_attention_create_like(cudnn, &model, &shape, false, bytes, &check));
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        audit_pass(&check, pass, bytes);
    fused_attention_destroy(&model);
    fused_attention_destroy(&check);
}

static void bidirectional_attention_is_dense_without_documents_and_needs_their_bound(void **state) {
    (void)state;
    AttentionShape shape = PACKED_SHAPE(DTYPE_BF16, 8, 512, 12, 12, 64, 0, 0.1f, false);
    shape.mask = ATTENTION_BIDIRECTIONAL;
    check_shape(&shape, false);
    shape.has_documents = true;
    assert_int_equal(fused_attention_check(&shape), ERROR_INPUT);
    assert_non_null(strstr(error_message(), "a bound on the documents"));
}

static void a_small_workspace_splits_heads_and_a_smaller_is_refused(void **state) {
    (void)state;
    const AttentionShape shape = PACKED_SHAPE(DTYPE_BF16, 3, 1001, 12, 3, 64, 0, 0, false);
    FusedAttention fused;
    require(fused_attention_create(cudnn, &shape, false, 5 * MIB, &fused));
    assert_int_equal(split_count(&fused.splits[PASS_BACKWARD]), 9);
    audit_pass(&fused, PASS_BACKWARD, 5 * MIB);
    fused_attention_destroy(&fused);

    assert_int_not_equal(fused_attention_create(cudnn, &shape, false, KIB, &fused), OK);
    assert_non_null(strstr(error_message(), "workspace"));
    assert_null(fused.plans[PASS_BACKWARD]);
}

static void other_shapes_and_unaligned_buffers_are_left_to_the_plain_kernel(void **state) {
    (void)state;
    FusedAttention fused;
    const AttentionShape shape = attention_packed(MODELS[0].shape);
    require(fused_attention_create(cudnn, &shape, false, GIB, &fused));
    Attention shorter = audit_operation(&shape), unaligned = shorter, op = shorter;
    shorter.shape.seq_len--;
    unaligned.d_v = (Bf16 *)unaligned.d_v + 1;
    Attention others[] = {op, op, op};
    others[0].shape.scale = 1, others[1].shape.q_stride += 8, others[2].shape.kv_stride += 8;
    for (int i = 0; i < COUNT_OF(others); i++)
        assert_false(fused_attention_takes(&fused, PASS_FORWARD, &others[i]));
    assert_false(fused_attention_takes(&fused, PASS_FORWARD, &shorter));
    assert_false(fused_attention_takes(&fused, PASS_BACKWARD, &unaligned));
    assert_true(fused_attention_takes(&fused, PASS_FORWARD, &unaligned));

    /* With no observer, the recorder fails the execution. */
    assert_int_equal(fused_attention_run(&fused, PASS_FORWARD, &op, audit_workspace()),
                     ERROR_DEVICE);
    assert_non_null(strstr(error_message(), "cuDNN attention failed"));
    fused_attention_destroy(&fused);
}

static void refusals_give_their_reason(void **state) {
    (void)state;
    static const struct {
        AttentionShape shape;
        const char *reason;
    } cases[] = {{SIZES(DTYPE_F32, 1, 128, 4, 2, 32, 0, 0, false), "bf16"},
                 {SIZES(DTYPE_BF16, 1, 128, 4, 2, 6, 0, 0, false), "multiple of 8"},
                 {SIZES(DTYPE_BF16, 3, 1001, 3, 3, 64, 0, 0, false), "multiple of 4"},
                 {SIZES(DTYPE_BF16, 4, 1001, 4, 4, 64, 0, 0, true), "with --document-mask"},
                 {SIZES(DTYPE_BF16, 1, 1 << 20, 32, 8, 128, 0, 0, false), "2^31"},
                 {SIZES(DTYPE_BF16, 1, 1 << 16, 128, 1, 128, 0, 0, false), "needs a workspace"},
                 {SIZES(DTYPE_BF16, 1, 1, 4, 2, 32, 0, 0, false), "cuDNN refuses the shape: s_q"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        FusedAttention fused;
        const AttentionShape shape = attention_packed(cases[i].shape);
        assert_int_not_equal(fused_attention_create(cudnn, &shape, true, GIB, &fused), OK);
        assert_non_null(strstr(error_message(), cases[i].reason));
    }
}

/* No engine's tiles fit this GPU's shared memory, which only cuDNN itself finds out. */
static void an_engines_refusal_is_one_line_with_its_reason(void **state) {
    (void)state;
    Gpu small = *gpu;
    small.shared_kib = 1;
    Cudnn *refusing;
    FusedAttention fused;
    require(gpu_open_cudnn(&small, &refusing));
    const AttentionShape shape = attention_packed(MODELS[2].shape);
    assert_int_not_equal(fused_attention_create(refusing, &shape, false, GIB, &fused), OK);
    print_message("%s\n", error_message());
    assert_non_null(strstr(error_message(), "cuDNN refuses the shape. Reason: "));
    assert_null(strchr(error_message(), '\n'));
    cudnn_close(refusing);
}

static void opening_a_device_that_is_not_there_fails(void **state) {
    (void)state;
    Cudnn *none = NULL;
    assert_int_equal(cudnn_open(&(CudnnTarget){.sm_version = 90}, &none), ERROR_DEVICE);
    assert_null(none);
}

static int open_gpu(void **state) {
    (void)state;
    print_message("cuDNN %d for the %s\n", cudnn_version(), gpu->name);
    if (!compiles_all)
        sample_open(gpu->name);
    require(gpu_open_cudnn(gpu, &cudnn));
    return 0;
}

static int close_gpu(void **state) {
    (void)state;
    cudnn_close(cudnn);
    return 0;
}

static int begin_test(void **state) {
    (void)state;
    recorder_set_compiling(compiles_all);
    cases_met = 0;
    return 0;
}

#define TEST(name) cmocka_unit_test_setup(name, begin_test)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_feature_has_plans),
        TEST(the_kernels_of_each_feature_compile),
        TEST(models_are_cut_into_pieces_that_cover_each_head_once),
        TEST(every_preset_has_plans_with_any_features),
        TEST(long_presets_fit_the_workspace_that_is_reserved),
        TEST(the_estimate_bounds_the_workspace_of_any_heads_and_length),
        TEST(a_short_check_is_cut_as_its_run_is_and_fits_the_same_workspace),
        TEST(every_preset_has_a_forward_plan_for_evaluation),
        TEST(dropout_is_in_sixteenths_on_sm_100_alone_and_scaled_to_match),
        TEST(plans_take_separate_buffers_and_any_scale),
        TEST(plans_take_a_soft_cap_and_values_of_another_size),
        TEST(rows_of_examples_have_a_ragged_sequence_for_each_document),
        TEST(a_check_of_more_documents_than_its_run_has_fits_the_same_workspace),
        TEST(bidirectional_attention_is_dense_without_documents_and_needs_their_bound),
        TEST(a_small_workspace_splits_heads_and_a_smaller_is_refused),
        TEST(other_shapes_and_unaligned_buffers_are_left_to_the_plain_kernel),
        TEST(refusals_give_their_reason),
        TEST(an_engines_refusal_is_one_line_with_its_reason),
        TEST(opening_a_device_that_is_not_there_fails),
    };
    gpu = argc > 1 ? gpu_find((int)strtol(argv[1], NULL, 10)) : NULL;
    compiles_all = argc == 3 && strcmp(argv[2], "--compile") == 0;
    if (!gpu || argc != 2 + compiles_all) {
        fputs("usage: test_cudnn 80|86|89|90|100|120 [--compile]\n", stderr);
        return 2;
    }
    return cmocka_run_group_tests(tests, open_gpu, close_gpu) != 0;
}
