/* The choice between cuDNN's attention and the plain kernel. */
#pragma once

#include "kernels/cuda/attention/attention_fused.h"
#include "kernels/cuda/common/variables.h"
#include "kernels/device.h"

/* A workload's attention comes in variants, numbered by how they differ from it: evaluation has no
 * dropout and may have documents where training has none, and some layers may have no window. */
enum { WITHOUT_DROPOUT = 1, WITHOUT_WINDOW = 2, WITH_DOCUMENTS = 4, ATTENTION_VARIANTS = 8 };

/* False if the workload has no such variant, or it repeats one with a lower number. */
bool attention_variant(const Workload *workload, int variant, AttentionShape *shape);
bool attention_variant_has_backward(const Workload *workload, int variant);

/* Starts zeroed, but for the first two fields. */
typedef struct {
    cudaStream_t stream;
    int sm_version;
    Cudnn *cudnn;                             /* opened when first needed */
    FusedAttention fused[ATTENTION_VARIANTS]; /* have plans where cuDNN was chosen */
    int64_t planned_bytes;                    /* the workspace that they were made for */
    char description[320];                    /* begins with "cuDNN" or "plain" */
    bool fell_back;
    float dropout; /* that the chosen kernel applies */
    /* What has been warned of. */
    char fallback_reason[256];
    bool warned_of_alignment, warned_of_dropout;
} AttentionKernel;

int64_t attention_workspace_bytes(const DeviceSettings *settings, const Workload *workload);
/* A Backend's check(): refuses --attention cudnn for a shape that cuDNN cannot train on any GPU. */
Status attention_check(const DeviceSettings *settings, const Workload *workload);

/* Chooses one kernel for the variants that training takes, and then one for those WITH_DOCUMENTS,
 * which have no say in the first choice. Where cuDNN cannot be had it warns, or fails if the
 * settings insist on it. */
Status attention_prepare(AttentionKernel *kernel, const DeviceSettings *settings,
                         const Workload *workload, int64_t workspace_bytes);
/* Makes `kernel` take what `model` does, cut as it is, for a workload that differs from the model's
 * only in being smaller. It borrows the model's cuDNN, so drop its plans and do not close it. */
Status attention_prepare_like(AttentionKernel *kernel, const AttentionKernel *model,
                              const Workload *workload, bool deterministic);
void attention_drop_plans(AttentionKernel *kernel);
void attention_close(AttentionKernel *kernel);

Status attention_run(AttentionKernel *kernel, AttentionPass pass, const Attention *op,
                     const Variables *variables, void *workspace);
