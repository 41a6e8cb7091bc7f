#include "kernels/cuda/attention/attention.h"

#include <assert.h>
#include <stdio.h>

#include "base/log.h"
#include "base/path.h"
#include "kernels/cuda/common/kernels.h"

int64_t attention_workspace_bytes(const DeviceSettings *settings, const Workload *workload) {
    int64_t bytes;
    if (settings->attention == ATTENTION_PLAIN || workload->forward_only ||
        fused_attention_workspace(&workload->attention, settings->deterministic, &bytes) != OK)
        return 0;
    return bytes;
}

/* After cuDNN has failed for `what`, with this thread's message. */
static Status refuse(const char *what) {
    Path reason = path_format("%s", error_message());
    return fail(ERROR_INPUT,
                "--attention cudnn: %s (with --attention auto, %s takes the plain kernel)",
                reason.text, what);
}

Status attention_check(const DeviceSettings *settings, const Workload *workload) {
    if (settings->attention != ATTENTION_CUDNN || !workload || workload->forward_only ||
        fused_attention_workspace(&workload->attention, settings->deterministic, &(int64_t){0}) ==
            OK)
        return OK;
    return refuse("attention");
}

bool attention_variant(const Workload *workload, int variant, AttentionShape *shape) {
    const AttentionShape *whole = &workload->attention;
    *shape = *whole;
    if (variant & (WITHOUT_DROPOUT | WITH_DOCUMENTS))
        shape->dropout = 0;
    if (variant & WITHOUT_WINDOW)
        shape->window = 0;
    if (variant & WITH_DOCUMENTS)
        shape->has_documents = true;
    int possible = (whole->window > 0 && workload->also_unwindowed ? WITHOUT_WINDOW : 0);
    if (variant & WITH_DOCUMENTS)
        possible |= workload->also_documents && !whole->has_documents ? WITH_DOCUMENTS : 0;
    else
        possible |= whole->dropout > 0 ? WITHOUT_DROPOUT : 0;
    return (variant & ~possible) == 0;
}

/* The variant without dropout has one for the self-check, which cannot compare cuDNN's masks. */
bool attention_variant_has_backward(const Workload *workload, int variant) {
    return !workload->forward_only && !(variant & WITH_DOCUMENTS);
}

static void drop_plans_from(AttentionKernel *kernel, int first) {
    for (int variant = first; variant < ATTENTION_VARIANTS; variant++)
        fused_attention_destroy(&kernel->fused[variant]);
}

void attention_drop_plans(AttentionKernel *kernel) {
    drop_plans_from(kernel, 0);
}

/* Plans the variants from `first` to below `end`, and keeps the plans that are still right. */
static Status plan_variants(AttentionKernel *kernel, const Workload *workload, bool deterministic,
                            int first, int end) {
    for (int variant = first; variant < end; variant++) {
        FusedAttention *fused = &kernel->fused[variant];
        AttentionShape shape;
        bool needed = attention_variant(workload, variant, &shape);
        bool backward = attention_variant_has_backward(workload, variant);
        if (needed && shapes_equal(&fused->splits[PASS_FORWARD].whole, &shape) &&
            backward == (fused->plans[PASS_BACKWARD] != NULL))
            continue;
        fused_attention_destroy(fused);
        if (needed)
            TRY((backward ? fused_attention_create : fused_attention_create_forward)(
                kernel->cudnn, &shape, deterministic, kernel->planned_bytes, fused));
    }
    return OK;
}

static void describe_cudnn(AttentionKernel *kernel, bool deterministic) {
    const FusedAttention *fused = &kernel->fused[0];
    const AttentionPass pass = fused->plans[PASS_BACKWARD] ? PASS_BACKWARD : PASS_FORWARD;
    int pieces = (int)split_count(&fused->splits[pass]);
    snprintf(kernel->description, sizeof kernel->description,
             "cuDNN%s, %s in %d piece%s with a workspace of %s",
             deterministic ? ", deterministic" : "", pass == PASS_BACKWARD ? "backward" : "forward",
             pieces, pieces == 1 ? "" : "s", figure_bytes(fused->workspace_bytes[pass]).text);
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

static Status take_cudnn(AttentionKernel *kernel, const Workload *workload, bool deterministic) {
    TRY(fused_attention_check(&workload->attention)); /* before loading cuDNN */
    if (!kernel->cudnn)
        TRY(cudnn_open(&(CudnnTarget){kernel->stream, kernel->sm_version, NULL}, &kernel->cudnn));
    TRY(plan_variants(kernel, workload, deterministic, 0, WITH_DOCUMENTS));
    describe_cudnn(kernel, deterministic);
    take_cudnn_dropout(kernel, workload->attention.dropout);
    return OK;
}

/* After cuDNN has failed for `what`, with this thread's message. A length ramp may meet the same
 * reason at each stage. */
static Status fall_back(AttentionKernel *kernel, const DeviceSettings *settings, const char *what) {
    char reason[sizeof kernel->fallback_reason];
    snprintf(reason, sizeof reason, "%s", error_message());
    if (settings->attention == ATTENTION_CUDNN)
        return refuse(what);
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

Status attention_prepare(AttentionKernel *kernel, const DeviceSettings *settings,
                         const Workload *workload, int64_t workspace_bytes) {
    assert(attention_shape_is_valid(&workload->attention));
    const bool deterministic = settings->deterministic;
    if (kernel->planned_bytes != workspace_bytes || settings->attention == ATTENTION_PLAIN)
        attention_drop_plans(kernel);
    kernel->planned_bytes = workspace_bytes;
    kernel->dropout = workload->attention.dropout;
    kernel->fell_back = false;
    if (settings->attention == ATTENTION_PLAIN) {
        describe_plain(kernel, "--attention plain asks for it");
        return OK;
    }
    if (take_cudnn(kernel, workload, deterministic) != OK) {
        attention_drop_plans(kernel);
        describe_plain(kernel, error_message());
        kernel->fell_back = true;
        return fall_back(kernel, settings, "attention");
    }
    if (plan_variants(kernel, workload, deterministic, WITH_DOCUMENTS, ATTENTION_VARIANTS) != OK) {
        drop_plans_from(kernel, WITH_DOCUMENTS);
        return fall_back(kernel, settings, "attention in packed evaluation sets");
    }
    return OK;
}

Status attention_prepare_like(AttentionKernel *kernel, const AttentionKernel *model,
                              const Workload *workload, bool deterministic) {
    *kernel = (AttentionKernel){
        .stream = model->stream, .sm_version = model->sm_version, .cudnn = model->cudnn};
    for (int variant = 0; variant < ATTENTION_VARIANTS; variant++) {
        AttentionShape shape;
        if (attention_variant(workload, variant, &shape) &&
            model->fused[variant].plans[PASS_FORWARD])
            TRY(fused_attention_create_like(model->cudnn, &model->fused[variant], &shape,
                                            deterministic, model->planned_bytes,
                                            &kernel->fused[variant]));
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
    for (int variant = 0; variant < ATTENTION_VARIANTS; variant++) {
        const FusedAttention *fused = &kernel->fused[variant];
        if (!shapes_equal(&fused->splits[pass].whole, &op->shape))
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
