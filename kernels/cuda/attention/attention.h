/* The choice between cuDNN's attention and the plain kernel. */
#pragma once

#include "kernels/cuda/attention/attention_fused.h"
#include "kernels/cuda/common/variables.h"
#include "kernels/device.h"

/* Each shape of a workload comes in variants: evaluation has no dropout, and may have documents
 * where training has none. */
typedef enum { AS_TRAINED, WITHOUT_DROPOUT, WITH_DOCUMENTS, ATTENTION_VARIANTS } AttentionVariant;

/* Of the workload's shape number `index`. False if it has no such variant, or that repeats an
 * earlier one. */
bool attention_variant(const Workload *workload, int index, AttentionVariant variant,
                       AttentionShape *shape);
bool attention_variant_has_backward(const Workload *workload, int index, AttentionVariant variant);

/* Starts zeroed, but for the first two fields. */
typedef struct {
    cudaStream_t stream;
    int sm_version;
    Cudnn *cudnn; /* opened when first needed */
    /* By the workload's shape and its variant. They have plans where cuDNN was chosen. */
    FusedAttention fused[MAX_ATTENTION_SHAPES][ATTENTION_VARIANTS];
    int64_t planned_bytes; /* the workspace that they were made for */
    char description[320]; /* begins with "cuDNN" if any shape takes it */
    bool fell_back;
    float dropout; /* that the chosen kernel applies */
    /* What has been warned of. */
    char fallback_reason[256];
    bool warned_of_alignment, warned_of_dropout;
} AttentionKernel;

/* Chooses, for each shape, one kernel for the variants that training takes, and then one for that
 * WITH_DOCUMENTS, which has no say in the first choice. Where cuDNN cannot be had it warns, or
 * fails if the settings insist on it. */
Status attention_prepare(AttentionKernel *kernel, const DeviceSettings *settings,
                         const Workload *workload, int64_t workspace_bytes);
/* Makes `kernel` take what `model` does, cut as it is, for a workload that differs from the model's
 * only in its shapes being smaller. It borrows the model's cuDNN, so drop its plans and do not
 * close it. */
Status attention_prepare_like(AttentionKernel *kernel, const AttentionKernel *model,
                              const Workload *workload, bool deterministic);
void attention_drop_plans(AttentionKernel *kernel);
void attention_close(AttentionKernel *kernel);

Status attention_run(AttentionKernel *kernel, AttentionPass pass, const Attention *op,
                     const Variables *variables, void *workspace);
