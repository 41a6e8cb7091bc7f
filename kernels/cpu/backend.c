/* The CPU back end's function table, over the kernels built for this processor. */
#include <assert.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/host/host.h"
#include "base/memory.h"
#include "kernels/cpu/attention_check.h"
#include "kernels/cpu/instructions.h"
#include "kernels/cpu/matmul_router.h"
#include "kernels/cpu/streams.h"
#include "kernels/operations/step_state.h"

#define PAGE 4096

typedef struct {
    Device device;
    CpuInstructions instructions;
    MatmulRouter matmuls;
    CpuStreams *streams;
    void *workspace; /* past the matmuls' own part */
    bool attends_on_amx, amx_checked;
} CpuDevice;

static CpuDevice *cpu_of(Device *device) {
    return (CpuDevice *)device;
}

static const CpuKernels *kernels_for(Device *device, DType dtype) {
    return cpu_kernels_for(&cpu_of(device)->instructions, dtype);
}

CpuStreams *cpu_streams_of(Device *device) {
    return cpu_of(device)->streams;
}

static Status choose_instructions(const DeviceSettings *settings, CpuInstructions *set) {
    TRY(cpu_instructions_choose(set));
    if (settings->attention == ATTENTION_PLAIN)
        set->amx = NULL;
    return OK;
}

static int64_t allocation_bytes(MemoryKind kind, int64_t bytes) {
    (void)kind;
    return round_up(bytes, 256);
}

static int64_t delta_bytes(const CpuInstructions *set, const DeltaShape *shape, bool backward,
                           int threads) {
    if (shape->key_heads == 0)
        return 0;
    return max64(cpu_kernels_for(set, shape->dtype)->convolution_scratch_bytes(shape, threads),
                 cpu_gemms_for(set, shape->dtype)->delta_scratch_bytes(shape, backward, threads));
}

static int64_t workspace_bytes(const DeviceSettings *settings, const Workload *workload) {
    CpuInstructions set;
    (void)choose_instructions(settings, &set); /* open() reports a bad name */
    int64_t matmul = matmul_router_scratch_bytes(&set, settings->threads);
    int64_t attention = 0;
    for (int i = 0; i < workload->attention_count; i++)
        attention =
            max64(attention, cpu_attention_for(&set, workload->dtype)
                                 ->scratch_bytes(&workload->attention[i], settings->threads));
    int64_t norm = cpu_kernels_for(&set, workload->dtype)
                       ->norm_scratch_bytes(workload->norm_width, settings->threads);
    int64_t delta =
        max64(delta_bytes(&set, &workload->delta, !workload->forward_only, settings->threads),
              delta_bytes(&set, &workload->frozen_delta, false, settings->threads));
    return matmul_router_own_bytes(workload) + max64(max64(matmul, delta), max64(attention, norm));
}

static Status count(int *devices) {
    *devices = 1;
    return OK;
}

static void close_device(Device *device) {
    cpu_streams_destroy(cpu_of(device)->streams);
    matmul_router_close(&cpu_of(device)->matmuls);
    free(device);
}

static Status check_settings(const DeviceSettings *settings, const Workload *workload) {
    (void)workload;
    if (attention_insists_on_cudnn(settings->attention))
        return fail(ERROR_INPUT,
                    "--attention cudnn and cudnn-dense need --device cuda; use auto or plain");
    return OK;
}

static Status open_device(const DeviceSettings *settings, Device **device) {
    CpuInstructions instructions;
    TRY(choose_instructions(settings, &instructions));
    omp_set_dynamic(0);
    omp_set_num_threads(settings->threads);

    CpuDevice *cpu = NEW(CpuDevice, 1);
    cpu->instructions = instructions;
    cpu->streams = cpu_streams_create(&cpu->device);
    Status status = matmul_router_open(&cpu->matmuls, &cpu->device, &cpu->instructions);
    if (status != OK) {
        close_device(&cpu->device);
        return status;
    }
    *device = &cpu->device;
    return OK;
}

/* Which instructions multiply bf16, and for which operations if not for all. */
static const char *bf16_path(const CpuDevice *cpu) {
    const bool amx_matmuls = cpu->matmuls.onednn_takes_bf16 && onednn_has_amx();
    if (cpu->instructions.amx)
        return amx_matmuls ? "with AMX for matmuls and attention" : "with AMX for attention";
    if (cpu->instructions.paired)
        return "with bf16 instructions";
    if (!cpu->matmuls.onednn_takes_bf16)
        return "without bf16 instructions";
    return amx_matmuls ? "with AMX for matmuls" : "with bf16 instructions for matmuls";
}

static void describe(Device *device, DeviceInfo *info) {
    const CpuDevice *cpu = cpu_of(device);
    int threads = device->settings.threads;
    *info = (DeviceInfo){.has_fp8 = true};
    snprintf(info->attention, sizeof info->attention, "%s", cpu->attends_on_amx ? "AMX" : "plain");
    snprintf(info->name, sizeof info->name, "%s %s, %d thread%s", cpu->instructions.title,
             bf16_path(cpu), threads, threads == 1 ? "" : "s");
    onednn_version(info->libraries, sizeof info->libraries);
    host_memory(&info->total_bytes, &info->free_bytes);
}

static Status prepare(Device *device, const Workload *workload, void *workspace) {
    CpuDevice *cpu = cpu_of(device);
    cpu->workspace = (char *)workspace + matmul_router_own_bytes(workload);
    matmul_router_prepare(&cpu->matmuls, workload, workspace, cpu->workspace);
    cpu->attends_on_amx = cpu->instructions.amx && workload->dtype == DTYPE_BF16;
    if (cpu->attends_on_amx && !cpu->amx_checked) {
        TRY(cpu_check_amx_attention(&cpu->instructions));
        cpu->amx_checked = true;
    }
    return OK;
}

/* Only a page that has been written is really reserved. The pattern is NaN in every type, so
 * nothing can come to rely on zeros that a GPU would not give. Where there are no huge pages, one
 * call maps a run in half the time that a fault for each page takes; an older kernel just refuses
 * it. */
static void touch(char *run, int64_t bytes, int64_t bytes_a_page) {
#ifdef MADV_POPULATE_WRITE
    const size_t lead = (uintptr_t)run % PAGE;
    if (bytes > PAGE)
        madvise(run - lead, lead + (size_t)bytes, MADV_POPULATE_WRITE);
#endif
    for (int64_t at = 0; at < bytes; at += PAGE)
        memset(run + at, 0xFF, (size_t)min64(bytes_a_page, bytes - at));
}

static Status allocate(Device *device, MemoryKind kind, int64_t bytes, void **pointer) {
    (void)device, (void)kind;
    if (posix_memalign(pointer, bytes >= HUGE_PAGE ? HUGE_PAGE : 256, (size_t)bytes) != 0)
        return fail(ERROR_SYSTEM, "cannot allocate %lld bytes of memory", (long long)bytes);
    if (bytes >= HUGE_PAGE)
        madvise(*pointer, (size_t)(bytes / HUGE_PAGE * HUGE_PAGE), MADV_HUGEPAGE);
    const int64_t written = bytes >= 32 * HUGE_PAGE ? 64 : PAGE; /* a line a page of a large one */
#pragma omp parallel for schedule(dynamic) if (bytes >= 2 * HUGE_PAGE)
    for (int64_t at = 0; at < bytes; at += HUGE_PAGE)
        touch((char *)*pointer + at, min64(HUGE_PAGE, bytes - at), written);
    return OK;
}

static void release(Device *device, MemoryKind kind, void *pointer) {
    (void)kind;
    /* After a failure a stream may still be inside its last task. */
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        cpu_drain(device, (Stream)stream);
    free(pointer);
}

/* A NULL source writes zeros. */
static void run_copy(void *arguments) {
    const Copy *op = arguments;
#pragma omp parallel for if (op->bytes >= 2 * MIB)
    for (int64_t at = 0; at < op->bytes; at += MIB) {
        size_t bytes = (size_t)min64(MIB, op->bytes - at);
        if (op->from)
            memcpy((char *)op->to + at, (const char *)op->from + at, bytes);
        else
            memset((char *)op->to + at, 0, bytes);
    }
}

static void copy(Device *device, Stream stream, const Copy *op) {
    cpu_submit(device, stream, run_copy, op, sizeof *op);
}

static void zero(Device *device, Stream stream, void *pointer, int64_t bytes) {
    copy(device, stream, &(Copy){.to = pointer, .bytes = bytes});
}

typedef struct {
    const CpuKernels *kernels;
    Accumulate op;
} AccumulateTask;

static void run_accumulate(void *arguments) {
    const AccumulateTask *task = arguments;
    task->kernels->accumulate(&task->op);
}

static void accumulate(Device *device, Stream stream, const Accumulate *op) {
    AccumulateTask task = {cpu_of(device)->instructions.kernels, *op};
    cpu_submit(device, stream, run_accumulate, &task, sizeof task);
}

typedef struct {
    const CpuKernels *kernels;
    SumParts op;
} SumPartsTask;

static void run_sum_parts(void *arguments) {
    const SumPartsTask *task = arguments;
    task->kernels->sum_parts(&task->op);
}

static void sum_parts(Device *device, Stream stream, const SumParts *op) {
    const DType dtype = op->sum_dtype == DTYPE_F16 ? DTYPE_F16 : op->dtype;
    SumPartsTask task = {kernels_for(device, dtype), *op};
    cpu_submit(device, stream, run_sum_parts, &task, sizeof task);
}

static void matmul(Device *device, const Matmul *op) {
    if (!device_failed(device))
        matmul_router_run(&cpu_of(device)->matmuls, op);
}

static void grouped_matmul(Device *device, const GroupedMatmul *op) {
    if (!device_failed(device))
        matmul_router_run_grouped(&cpu_of(device)->matmuls, op);
}

static void attention_forward(Device *device, const Attention *op) {
    assert(attention_shape_is_valid(&op->shape));
    CpuDevice *cpu = cpu_of(device);
    if (!device_failed(device))
        cpu_attention_for(&cpu->instructions, op->shape.dtype)->forward(op, cpu->workspace);
}

static void attention_backward(Device *device, const Attention *op) {
    assert(attention_shape_is_valid(&op->shape));
    CpuDevice *cpu = cpu_of(device);
    if (!device_failed(device))
        cpu_attention_for(&cpu->instructions, op->shape.dtype)->backward(op, cpu->workspace);
}

static void cached_attention(Device *device, const CachedAttention *op) {
    assert(attention_shape_is_valid(&op->shape));
    if (!device_failed(device))
        kernels_for(device, op->shape.dtype)->cached_attention(op);
}

static void delta_rule_forward(Device *device, const DeltaRule *op) {
    CpuDevice *cpu = cpu_of(device);
    if (!device_failed(device))
        cpu_gemms_for(&cpu->instructions, op->shape.dtype)->delta_rule_forward(op, cpu->workspace);
}

static void delta_rule_backward(Device *device, const DeltaRule *op) {
    CpuDevice *cpu = cpu_of(device);
    if (!device_failed(device))
        cpu_gemms_for(&cpu->instructions, op->shape.dtype)->delta_rule_backward(op, cpu->workspace);
}

static void step_decide(Device *device, const StepDecide *op) {
    if (!device_failed(device))
        step_state_advance(op);
}

/* `dtype` is the one of the operation's types that can be fp16, if any can. */
#define KERNEL_BY(dtype, name, Type, ...)                                                          \
    static void name(Device *device, const Type *op) {                                             \
        if (!device_failed(device))                                                                \
            kernels_for(device, dtype)->name(__VA_ARGS__);                                         \
    }
#define KERNEL(...) KERNEL_BY(op->dtype, __VA_ARGS__)

KERNEL(dequantize, Dequantize, op)
KERNEL(amax, Amax, op)
KERNEL(fp8_cast, Fp8Cast, op)
KERNEL(pieces_amax, Fp8Pieces, op)
KERNEL(pieces_cast, Fp8Pieces, op)
KERNEL(group_amax, Compress, op)
KERNEL(compress, Compress, op)
KERNEL(embedding_forward, EmbeddingForward, op)
KERNEL(embedding_backward, EmbeddingBackward, op)
KERNEL(one_hot, OneHot, op)
KERNEL(norm_forward, NormForward, op)
KERNEL(norm_backward, NormBackward, op, cpu_of(device)->workspace)
KERNEL(head_norm_forward, HeadNorm, op)
KERNEL(head_norm_backward, HeadNorm, op, cpu_of(device)->workspace)
KERNEL(scale, Scale, op)
KERNEL(clip_forward, Clip, op)
KERNEL(clip_backward, Clip, op)
KERNEL(tanh_backward, TanhBackward, op)
KERNEL(wide_norm_sums, WideNorm, op)
KERNEL(wide_norm_forward, WideNorm, op)
KERNEL(wide_norm_backward, WideNorm, op, cpu_of(device)->workspace)
KERNEL(add_rows, AddRows, op)
KERNEL(sum_rows, SumRows, op)
KERNEL(grouped_sum_rows, GroupedSumRows, op)
KERNEL(dropout, Dropout, op)
KERNEL(rope, Rope, op)
KERNEL(sinks_forward, AttentionSinks, op)
KERNEL(sinks_backward, AttentionSinks, op)
KERNEL(latent_heads_forward, LatentHeads, op)
KERNEL(latent_heads_backward, LatentHeads, op)
KERNEL(pack_heads, HeadPacking, op)
KERNEL(unpack_heads, HeadPacking, op)
KERNEL(swiglu_forward, Swiglu, op)
KERNEL(swiglu_backward, Swiglu, op)
KERNEL_BY(op->shape.dtype, convolution_forward, Convolution, op, cpu_of(device)->workspace)
KERNEL_BY(op->shape.dtype, convolution_backward, Convolution, op, cpu_of(device)->workspace)
KERNEL(output_gate_forward, OutputGate, op)
KERNEL(output_gate_backward, OutputGate, op)
KERNEL(gelu_forward, Gelu, op)
KERNEL(gelu_backward, Gelu, op)
KERNEL(route_forward, Route, op)
KERNEL(route_backward, Route, op)
KERNEL_BY(op->route.dtype, route_scales_forward, RouteScales, op)
KERNEL_BY(op->route.dtype, route_scales_backward, RouteScales, op)
KERNEL_BY(DTYPE_F32, balance_tally, BalanceTerms, op)
KERNEL_BY(DTYPE_F32, balance_add, BalanceTerms, op)
KERNEL_BY(DTYPE_F32, sort_choices, SortChoices, op)
KERNEL(dispatch, Dispatch, op)
KERNEL(combine_forward, Combine, op)
KERNEL(combine_backward, Combine, op)
KERNEL(logit_statistics, CrossEntropy, op)
KERNEL(cross_entropy, CrossEntropy, op)
KERNEL(score_targets, CrossEntropy, op)
KERNEL_BY(op->student.dtype, distill_statistics, Distill, op)
KERNEL_BY(op->student.dtype, distill, Distill, op)
KERNEL_BY(DTYPE_F32, loss_sum, LossSum, op)
KERNEL_BY(DTYPE_F32, document_scores, DocumentScores, op)
KERNEL_BY(DTYPE_F32, preference_loss, PreferenceLoss, op)
KERNEL(square_sum, SquareSum, op)
KERNEL(measure, Measure, op)
KERNEL_BY(op->weight_dtype, adamw, AdamW, op)
KERNEL_BY(op->weight_dtype, lamb_squares, AdamW, op)
KERNEL_BY(DTYPE_F32, muon_momentum, MuonMomentum, op)
KERNEL_BY(DTYPE_F32, muon_mix, MuonMix, op)
KERNEL_BY(op->weight_dtype, muon_update, MuonUpdate, op)

const Backend cpu_backend = {
    .name = "cpu",
    /* Sockets are several times slower than packing, but their copies take the cores that compute,
     * so only the waits are gained. */
    .exchange_worth = 1,
    .allocation_bytes = allocation_bytes,
    .check = check_settings,
    .workspace_bytes = workspace_bytes,
    .count = count,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .prepare = prepare,
    .allocate = allocate,
    .release = release,
    .event_create = cpu_event_create,
    .event_destroy = cpu_event_destroy,
    .record = cpu_record,
    .wait = cpu_wait,
    .event_done = cpu_event_done,
    .event_seconds = cpu_event_seconds,
    .copy = copy,
    .zero = zero,
    .accumulate = accumulate,
    .sum_parts = sum_parts,
    .matmul = matmul,
    .grouped_matmul = grouped_matmul,
    .grouped_sum_rows = grouped_sum_rows,
    .dequantize = dequantize,
    .amax = amax,
    .fp8_cast = fp8_cast,
    .pieces_amax = pieces_amax,
    .pieces_cast = pieces_cast,
    .group_amax = group_amax,
    .compress = compress,
    .embedding_forward = embedding_forward,
    .embedding_backward = embedding_backward,
    .one_hot = one_hot,
    .norm_forward = norm_forward,
    .norm_backward = norm_backward,
    .head_norm_forward = head_norm_forward,
    .head_norm_backward = head_norm_backward,
    .scale = scale,
    .clip_forward = clip_forward,
    .clip_backward = clip_backward,
    .tanh_backward = tanh_backward,
    .wide_norm_sums = wide_norm_sums,
    .wide_norm_forward = wide_norm_forward,
    .wide_norm_backward = wide_norm_backward,
    .add_rows = add_rows,
    .sum_rows = sum_rows,
    .dropout = dropout,
    .rope = rope,
    .attention_forward = attention_forward,
    .attention_backward = attention_backward,
    .cached_attention = cached_attention,
    .sinks_forward = sinks_forward,
    .sinks_backward = sinks_backward,
    .latent_heads_forward = latent_heads_forward,
    .latent_heads_backward = latent_heads_backward,
    .pack_heads = pack_heads,
    .unpack_heads = unpack_heads,
    .swiglu_forward = swiglu_forward,
    .swiglu_backward = swiglu_backward,
    .convolution_forward = convolution_forward,
    .convolution_backward = convolution_backward,
    .delta_rule_forward = delta_rule_forward,
    .delta_rule_backward = delta_rule_backward,
    .output_gate_forward = output_gate_forward,
    .output_gate_backward = output_gate_backward,
    .gelu_forward = gelu_forward,
    .gelu_backward = gelu_backward,
    .route_forward = route_forward,
    .route_backward = route_backward,
    .route_scales_forward = route_scales_forward,
    .route_scales_backward = route_scales_backward,
    .balance_tally = balance_tally,
    .balance_add = balance_add,
    .sort_choices = sort_choices,
    .dispatch = dispatch,
    .combine_forward = combine_forward,
    .combine_backward = combine_backward,
    .logit_statistics = logit_statistics,
    .cross_entropy = cross_entropy,
    .score_targets = score_targets,
    .distill_statistics = distill_statistics,
    .distill = distill,
    .loss_sum = loss_sum,
    .document_scores = document_scores,
    .preference_loss = preference_loss,
    .square_sum = square_sum,
    .measure = measure,
    .step_decide = step_decide,
    .adamw = adamw,
    .lamb_squares = lamb_squares,
    .muon_momentum = muon_momentum,
    .muon_mix = muon_mix,
    .muon_update = muon_update,
};
