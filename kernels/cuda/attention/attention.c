#include "kernels/cuda/attention/attention.h"

#include <assert.h>
#include <stdio.h>

#include "base/log.h"
#include "base/path.h"
#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda_sizing/sizing.h"

bool attention_variant(const Workload *workload, int index, AttentionVariant variant,
                       AttentionShape *shape) {
    const AttentionShape *trained = &workload->attention[index];
    *shape = *trained;
    if (variant == AS_TRAINED)
        return true;
    shape->dropout = 0;
    if (variant == WITHOUT_DROPOUT)
        return trained->dropout > 0;
    shape->has_documents = true;
    return workload->also_documents && !trained->has_documents;
}

/* The variant without dropout has one for the self-check, which cannot compare cuDNN's masks. */
bool attention_variant_has_backward(const Workload *workload, int index, AttentionVariant variant) {
    return workload_trains_attention(workload, index) && variant != WITH_DOCUMENTS;
}

static void drop_shape(AttentionKernel *kernel, int index) {
    for (AttentionVariant variant = 0; variant < ATTENTION_VARIANTS; variant++)
        fused_attention_destroy(&kernel->fused[index][variant]);
}

static void drop_shapes_from(AttentionKernel *kernel, int first) {
    for (int index = first; index < MAX_ATTENTION_SHAPES; index++)
        drop_shape(kernel, index);
}

void attention_drop_plans(AttentionKernel *kernel) {
    drop_shapes_from(kernel, 0);
}

/* Keeps plans that are still right. */
static Status plan_variant(AttentionKernel *kernel, const Workload *workload, bool deterministic,
                           int index, AttentionVariant variant) {
    FusedAttention *fused = &kernel->fused[index][variant];
    AttentionShape shape;
    bool needed = attention_variant(workload, index, variant, &shape);
    bool backward = attention_variant_has_backward(workload, index, variant);
    if (needed && shapes_equal(&fused->splits[PASS_FORWARD].whole, &shape) &&
        backward == (fused->plans[PASS_BACKWARD] != NULL))
        return OK;
    fused_attention_destroy(fused);
    if (!needed)
        return OK;
    return (backward ? fused_attention_create : fused_attention_create_forward)(
        kernel->cudnn, &shape, deterministic, kernel->planned_bytes, fused);
}

static void describe_cudnn(AttentionKernel *kernel, const FusedAttention *fused,
                           bool deterministic) {
    const AttentionPass pass = fused->plans[PASS_BACKWARD] ? PASS_BACKWARD : PASS_FORWARD;
    int pieces = (int)split_count(&fused->splits[pass]);
    snprintf(kernel->description, sizeof kernel->description,
             "cuDNN%s, %s in %d piece%s with a workspace of %s",
             deterministic ? ", deterministic" : "", pass == PASS_BACKWARD ? "backward" : "forward",
             pieces, pieces == 1 ? "" : "s", figure_bytes(fused->workspace_bytes[pass]).text);
}

static void append_description(AttentionKernel *kernel, const char *before, const char *text) {
    const size_t length = strlen(kernel->description);
    snprintf(kernel->description + length, sizeof kernel->description - length, "%s%s", before,
             text);
}

/* The first shape that keeps a dense pass speaks for all. */
static void describe_documents(AttentionKernel *kernel, int count) {
    const FusedAttention *told = NULL;
    for (int i = 0; i < count * ATTENTION_VARIANTS; i++) {
        const FusedAttention *fused =
            &kernel->fused[i / ATTENTION_VARIANTS][i % ATTENTION_VARIANTS];
        if (fused->splits[PASS_FORWARD].whole.has_documents && (!told || !told->why_dense[0]))
            told = fused;
    }
    if (told && !told->why_dense[0])
        append_description(kernel, "; documents are ragged", "");
    else if (told && told->splits[PASS_FORWARD].slots > 0)
        append_description(kernel, "; documents are ragged only forward, because ",
                           told->why_dense);
    else if (told)
        append_description(kernel, "; documents are masked in dense rows, because ",
                           told->why_dense);
}

static void take_cudnn_dropout(AttentionKernel *kernel, float asked) {
    kernel->dropout = cudnn_dropout_rate(kernel->sm_version, asked);
    if (kernel->dropout == asked || kernel->warned_of_dropout)
        return;
    kernel->warned_of_dropout = true;
    log_warning("on this GPU cuDNN drops attention probabilities only in sixteenths, so attention "
                "dropout is %g and not %g, and is scaled to match; --attention plain keeps the "
                "rate, but is far slower",
                kernel->dropout, asked);
}

static Status take_cudnn(AttentionKernel *kernel, const DeviceSettings *settings,
                         const Workload *workload, int index) {
    const bool deterministic = settings->deterministic;
    const CudnnTarget target = {.stream = kernel->stream,
                                .sm_version = kernel->sm_version,
                                .dense = settings->attention == ATTENTION_CUDNN_DENSE};
    TRY(fused_attention_check(&workload->attention[index])); /* before loading cuDNN */
    if (!kernel->cudnn)
        TRY(cudnn_open(&target, &kernel->cudnn));
    TRY(plan_variant(kernel, workload, deterministic, index, AS_TRAINED));
    TRY(plan_variant(kernel, workload, deterministic, index, WITHOUT_DROPOUT));
    if (index > 0 && index >= workload->attention_count - workload->frozen_attention_count)
        return OK; /* the model that trains is the one that is described */
    describe_cudnn(kernel, &kernel->fused[index][AS_TRAINED], deterministic);
    take_cudnn_dropout(kernel, workload->attention[index].dropout);
    return OK;
}

/* After cuDNN has failed for `what`, with this thread's message. A length ramp may meet the same
 * reason at each stage. */
static Status fall_back(AttentionKernel *kernel, const DeviceSettings *settings, const char *what) {
    char reason[sizeof kernel->fallback_reason];
    snprintf(reason, sizeof reason, "%s", error_message());
    if (attention_insists_on_cudnn(settings->attention))
        return cuda_refuse_cudnn(what);
    if (strcmp(reason, kernel->fallback_reason) != 0)
        log_warning("%s falls back to the plain kernel, which is about 30 times slower than "
                    "cuDNN's, because %s",
                    what, reason);
    memcpy(kernel->fallback_reason, reason, sizeof reason);
    return OK;
}

static void describe_plain(AttentionKernel *kernel, const char *reason) {
    snprintf(kernel->description, sizeof kernel->description, "plain kernel, because %.255s",
             reason);
}

/* Plans what training takes. One warning, for the first shape that is refused, stands for all. */
static Status choose_kernels(AttentionKernel *kernel, const DeviceSettings *settings,
                             const Workload *workload) {
    const AttentionShape *refused = NULL;
    Failure refusal = {0};
    int taken = 0;
    for (int i = 0; i < workload->attention_count; i++) {
        Status status = take_cudnn(kernel, settings, workload, i);
        taken += status == OK;
        if (status == OK)
            continue;
        failure_keep(&refusal, status);
        refused = refused ? refused : &workload->attention[i];
        drop_shape(kernel, i);
    }
    if (!refused)
        return OK;
    kernel->fell_back = true;
    (void)failure_raise(&refusal);
    if (taken == 0) {
        describe_plain(kernel, error_message());
        return fall_back(kernel, settings, "attention");
    }
    char what[96];
    snprintf(what, sizeof what, "attention with heads of size %d and %s window",
             (int)refused->head_size, refused->window ? "a" : "no");
    append_description(kernel, "; plain kernel for ", what);
    return fall_back(kernel, settings, what);
}

Status attention_prepare(AttentionKernel *kernel, const DeviceSettings *settings,
                         const Workload *workload, int64_t workspace_bytes) {
    const int count = workload->attention_count;
    for (int i = 0; i < count; i++)
        assert(attention_shape_is_valid(&workload->attention[i]));
    const bool plain = settings->attention == ATTENTION_PLAIN;
    drop_shapes_from(kernel, kernel->planned_bytes != workspace_bytes || plain ? 0 : count);
    kernel->planned_bytes = workspace_bytes;
    kernel->dropout = count ? workload->attention[0].dropout : 0;
    kernel->fell_back = false;
    if (plain || count == 0) {
        describe_plain(kernel, plain ? "--attention plain asks for it" : "no layer attends");
        return OK;
    }
    TRY(choose_kernels(kernel, settings, workload));
    for (int i = 0; i < count; i++)
        if (kernel->fused[i][AS_TRAINED].plans[PASS_FORWARD] &&
            plan_variant(kernel, workload, settings->deterministic, i, WITH_DOCUMENTS) != OK)
            TRY(fall_back(kernel, settings, "attention in packed evaluation sets"));
    describe_documents(kernel, count);
    return OK;
}

Status attention_prepare_like(AttentionKernel *kernel, const AttentionKernel *model,
                              const Workload *workload, bool deterministic) {
    *kernel = (AttentionKernel){
        .stream = model->stream, .sm_version = model->sm_version, .cudnn = model->cudnn};
    for (int i = 0; i < workload->attention_count; i++)
        for (AttentionVariant variant = 0; variant < ATTENTION_VARIANTS; variant++) {
            const FusedAttention *like = &model->fused[i][variant];
            AttentionShape shape;
            if (attention_variant(workload, i, variant, &shape) && like->plans[PASS_FORWARD])
                TRY(fused_attention_create_like(model->cudnn, like, &shape, deterministic,
                                                model->planned_bytes, &kernel->fused[i][variant]));
        }
    return OK;
}

void attention_close(AttentionKernel *kernel) {
    attention_drop_plans(kernel);
    cudnn_close(kernel->cudnn);
    kernel->cudnn = NULL;
}

static Status run_fused(const AttentionKernel *kernel, const FusedAttention *fused,
                        AttentionPass pass, const Attention *op, const Variables *variables,
                        void *workspace) {
    if (op->shape.dropout > 0)
        launch_seeds(kernel->stream, &op->place, variables, split_count(&fused->splits[pass]),
                     SEED_STRIDE, workspace);
    return fused_attention_run(fused, pass, op, workspace);
}

Status attention_run(AttentionKernel *kernel, AttentionPass pass, const Attention *op,
                     const Variables *variables, void *workspace) {
    assert(attention_shape_is_valid(&op->shape));
    for (int i = 0; i < MAX_ATTENTION_SHAPES * ATTENTION_VARIANTS; i++) {
        const FusedAttention *fused =
            &kernel->fused[i / ATTENTION_VARIANTS][i % ATTENTION_VARIANTS];
        if (!fused_attention_has_plan(fused, pass, &op->shape))
            continue;
        if (fused_attention_takes(fused, pass, op))
            return run_fused(kernel, fused, pass, op, variables, workspace);
        /* The other pass may have taken cuDNN, whose masks differ from the plain kernel's. */
        if (op->shape.dropout > 0)
            return fail(ERROR_DEVICE, "attention with dropout needs 16-byte aligned buffers");
        if (!kernel->warned_of_alignment)
            log_warning(
                "attention's buffers are not 16-byte aligned, so it takes the plain kernel");
        kernel->warned_of_alignment = true;
    }
    if (pass == PASS_FORWARD)
        launch_plain_attention_forward(kernel->stream, op, variables);
    else
        launch_plain_attention_backward(kernel->stream, op, variables);
    return OK;
}
