/* A device: memory, streams, events and operations as one function table.
 *
 * Work is queued on a stream and runs in order there; streams are ordered against each other only
 * by events, with CUDA's rules. Queueing never fails. The first failure, from a back end, a
 * collective or a peer, sticks to the device, turns later work into nothing, and is returned by
 * the next device_check() or wait. One thread drives a device; only device_fail(),
 * device_failed() and device_open_call() may be called from others.
 */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "kernels/operations/compress.h"
#include "kernels/operations/delta.h"
#include "kernels/operations/distillation.h"
#include "kernels/operations/fp8.h"
#include "kernels/operations/fused_matmul.h"
#include "kernels/operations/grouped_matmul.h"
#include "kernels/operations/head_packing.h"
#include "kernels/operations/latent.h"
#include "kernels/operations/loss.h"
#include "kernels/operations/one_hot.h"
#include "kernels/operations/operations.h"
#include "kernels/operations/optimizers.h"
#include "kernels/operations/preference.h"
#include "kernels/operations/routing.h"
#include "kernels/operations/scaling.h"
#include "kernels/operations/sum_parts.h"
#include "kernels/operations/update.h"
#include "kernels/operations/wide_norm.h"

/* The CPU aligns a buffer of this size or more to it. */
#define HUGE_PAGE (2 * MIB)

typedef enum {
    STREAM_COMPUTE,
    STREAM_GATHER,    /* all-gathers of weights */
    STREAM_REDUCE,    /* reduce-scatters of gradients */
    STREAM_UPLOAD,    /* host to device */
    STREAM_DOWNLOAD,  /* device to host */
    STREAM_EXCHANGE,  /* tensor and expert parallelism's exchanges that run beside compute */
    STREAM_FORWARD,   /* hidden states, from one stage of a pipeline to the next */
    STREAM_BACKWARD,  /* their gradients, the other way */
    STREAM_REPLICATE, /* all-reduces of gradients between replicas */
    STREAM_COUNT,
} Stream;

typedef enum {
    MEMORY_DEVICE,
    MEMORY_HOST, /* pinned: the only host memory that a queued copy may touch */
    MEMORY_KIND_COUNT,
} MemoryKind;

typedef enum { COPY_TO_DEVICE, COPY_TO_HOST, COPY_ON_DEVICE } CopyDirection;

typedef struct {
    CopyDirection direction;
    void *to;
    const void *from;
    int64_t bytes;
} Copy;

typedef enum {
    ATTENTION_AUTO,
    ATTENTION_CUDNN,
    ATTENTION_PLAIN,
    ATTENTION_CUDNN_DENSE, /* never ragged */
} AttentionChoice;

static inline bool attention_insists_on_cudnn(AttentionChoice choice) {
    return choice == ATTENTION_CUDNN || choice == ATTENTION_CUDNN_DENSE;
}

typedef struct {
    int local_rank; /* takes GPU local_rank modulo the number visible */
    int threads;    /* of the CPU back end */
    double timeout; /* seconds that any wait may take */
    AttentionChoice attention;
    bool deterministic;
    bool no_autotune; /* a matmul's algorithm is not chosen by timing, as if deterministic */
    bool graphs;      /* work that repeats on STREAM_COMPUTE is replayed, with the same results */
} DeviceSettings;

/* What a device with graphs may take for them, beyond what is allocated from it. */
#define GRAPH_DEVICE_BYTES (256 * MIB)
#define GRAPH_HOST_BYTES (256 * MIB)

enum { MAX_ATTENTION_SHAPES = 12 };

/* The largest work that will be queued, which sizes the workspace. */
typedef struct {
    DType dtype;
    AttentionShape attention[MAX_ATTENTION_SHAPES]; /* the layers' distinct shapes, if any */
    int attention_count;
    DeltaShape delta; /* of the gated delta layers; zeroed if there are none */
    /* Of a second model, which only goes forward: the last so many of the shapes, and its delta. */
    int frozen_attention_count;
    DeltaShape frozen_delta;
    int64_t norm_width;
    bool also_documents; /* some forward passes, without dropout, have documents all the same */
    bool forward_only;   /* there is no backward pass, and no dropout */
    bool has_groups;     /* of rows, for grouped matmuls */
    bool has_gelu_matmuls, has_batched_matmuls; /* for the self-check */
    bool fp8; /* some matmuls have FP8 operands; prepare() refuses a GPU without them */
} Workload;

/* Does nothing for a shape that it has. */
void workload_add_attention(Workload *workload, const AttentionShape *shape);

static inline bool workload_trains_attention(const Workload *workload, int index) {
    return !workload->forward_only &&
           index < workload->attention_count - workload->frozen_attention_count;
}

typedef struct {
    char name[128];      /* "NVIDIA H100 80GB HBM3", "CPU, AVX2" */
    char libraries[256]; /* with versions */
    bool has_fp8;        /* it takes a workload with FP8 */
    /* These three after prepare: */
    char attention[320];      /* which kernel runs and, if not the fastest, why */
    bool attention_fell_back; /* to a slower kernel than was asked for */
    float attention_dropout;  /* the rate that it applies, which may be the workload's rounded */
    int64_t total_bytes, free_bytes;
} DeviceInfo;

typedef struct Device Device;
typedef struct Event Event;
typedef struct SpanListener SpanListener; /* see span.h */

typedef struct {
    const char *name; /* "cpu" or "cuda" */
    bool has_graphs;
    /* The bytes of weights that matmuls can read once more in the time that they gain by running
     * beside the exchange of one byte with another rank. */
    int exchange_worth;

    /* These four need no device, driver or GPU. */
    /* Refuses settings that are sure to fail, alone or with `workload`, which may be NULL. */
    Status (*check)(const DeviceSettings *settings, const Workload *workload);
    int64_t (*allocation_bytes)(MemoryKind kind, int64_t bytes); /* what allocate() really takes */
    int64_t (*workspace_bytes)(const DeviceSettings *settings, const Workload *workload);
    /* Fails, saying why, with ERROR_INPUT where there is none, and with ERROR_DEVICE where a driver
     * is installed but cannot be used. */
    Status (*count)(int *devices);

    /* open() allocates a struct that starts with a zeroed Device; close() frees it. Before
     * close(), all work has been waited for unless the device has failed. */
    Status (*open)(const DeviceSettings *settings, Device **device);
    void (*close)(Device *device);
    void (*describe)(Device *device, DeviceInfo *info);

    /* Hands over a workspace of workspace_bytes() and builds whatever the workload needs; call it
     * before any operation, and again to change the workload. Attention in one of the workload's
     * shapes, with or without its dropout, takes the kernel chosen for that shape; any other takes
     * the plain one. It warns if a choice is a slower kernel than was asked for. */
    Status (*prepare)(Device *device, const Workload *workload, void *workspace);
    /* After prepare: compares the libraries' results with the plain kernels on small random inputs
     * and names the operation that differs. Frees what it allocates. NULL if there is none. */
    Status (*self_check)(Device *device);

    /* 256-byte aligned, with undefined contents. */
    Status (*allocate)(Device *device, MemoryKind kind, int64_t bytes, void **pointer);
    void (*release)(Device *device, MemoryKind kind, void *pointer);
    /* The same for device memory that collectives can register, and then use in place. It takes
     * allocation_bytes() too. NULL where they have no such memory. */
    Status (*allocate_shared)(Device *device, int64_t bytes, void **pointer);
    void (*release_shared)(Device *device, void *pointer);

    /* An event that was never recorded counts as done. A wait is for the latest record made before
     * the call. event_done() blocks for at most `seconds`. event_seconds() takes done, timed
     * events. */
    Status (*event_create)(Device *device, bool timed, Event **event);
    void (*event_destroy)(Device *device, Event *event);
    void (*record)(Device *device, Stream stream, Event *event);
    void (*wait)(Device *device, Stream stream, Event *event);
    bool (*event_done)(Device *device, Event *event, double seconds);
    double (*event_seconds)(Device *device, Event *from, Event *to);

    /* For the vendor's profiler; NULL where there is none. Ranges nest, on the driving thread. */
    void (*range_begin)(const char *name);
    void (*range_end)(void);
    void (*capture)(Device *device, bool on);

    /* On any stream. */
    void (*copy)(Device *device, Stream stream, const Copy *op);
    void (*zero)(Device *device, Stream stream, void *pointer, int64_t bytes);
    void (*accumulate)(Device *device, Stream stream, const Accumulate *op);
    void (*sum_parts)(Device *device, Stream stream, const SumParts *op);

    /* On STREAM_COMPUTE, which owns the workspace. */
    void (*matmul)(Device *device, const Matmul *op);
    /* These three are NULL where the back end has none. */
    void (*biased_matmul)(Device *device, const BiasedMatmul *op);
    void (*gelu_matmul)(Device *device, const GeluMatmul *op);
    void (*batched_matmul)(Device *device, const BatchedMatmul *op);
    void (*grouped_matmul)(Device *device, const GroupedMatmul *op);
    void (*grouped_sum_rows)(Device *device, const GroupedSumRows *op);
    void (*dequantize)(Device *device, const Dequantize *op);
    void (*amax)(Device *device, const Amax *op);
    void (*fp8_cast)(Device *device, const Fp8Cast *op);
    void (*pieces_amax)(Device *device, const Fp8Pieces *op);
    void (*pieces_cast)(Device *device, const Fp8Pieces *op);
    void (*group_amax)(Device *device, const Compress *op);
    void (*compress)(Device *device, const Compress *op);
    void (*embedding_forward)(Device *device, const EmbeddingForward *op);
    void (*embedding_backward)(Device *device, const EmbeddingBackward *op);
    void (*one_hot)(Device *device, const OneHot *op);
    void (*norm_forward)(Device *device, const NormForward *op);
    void (*norm_backward)(Device *device, const NormBackward *op);
    void (*head_norm_forward)(Device *device, const HeadNorm *op);
    void (*head_norm_backward)(Device *device, const HeadNorm *op);
    void (*scale)(Device *device, const Scale *op);
    void (*clip_forward)(Device *device, const Clip *op);
    void (*clip_backward)(Device *device, const Clip *op);
    void (*tanh_backward)(Device *device, const TanhBackward *op);
    void (*wide_norm_sums)(Device *device, const WideNorm *op);
    void (*wide_norm_forward)(Device *device, const WideNorm *op);
    void (*wide_norm_backward)(Device *device, const WideNorm *op);
    void (*add_rows)(Device *device, const AddRows *op);
    void (*sum_rows)(Device *device, const SumRows *op);
    void (*dropout)(Device *device, const Dropout *op);
    void (*rope)(Device *device, const Rope *op);
    void (*attention_forward)(Device *device, const Attention *op);
    void (*attention_backward)(Device *device, const Attention *op);
    void (*cached_attention)(Device *device, const CachedAttention *op);
    void (*sinks_forward)(Device *device, const AttentionSinks *op);
    void (*sinks_backward)(Device *device, const AttentionSinks *op);
    void (*latent_heads_forward)(Device *device, const LatentHeads *op);
    void (*latent_heads_backward)(Device *device, const LatentHeads *op);
    void (*pack_heads)(Device *device, const HeadPacking *op);
    void (*unpack_heads)(Device *device, const HeadPacking *op);
    void (*swiglu_forward)(Device *device, const Swiglu *op);
    void (*swiglu_backward)(Device *device, const Swiglu *op);
    void (*convolution_forward)(Device *device, const Convolution *op);
    void (*convolution_backward)(Device *device, const Convolution *op);
    void (*delta_rule_forward)(Device *device, const DeltaRule *op);
    void (*delta_rule_backward)(Device *device, const DeltaRule *op);
    void (*output_gate_forward)(Device *device, const OutputGate *op);
    void (*output_gate_backward)(Device *device, const OutputGate *op);
    void (*gelu_forward)(Device *device, const Gelu *op);
    void (*gelu_backward)(Device *device, const Gelu *op);
    void (*route_forward)(Device *device, const Route *op);
    void (*route_backward)(Device *device, const Route *op);
    void (*route_scales_forward)(Device *device, const RouteScales *op);
    void (*route_scales_backward)(Device *device, const RouteScales *op);
    void (*balance_tally)(Device *device, const BalanceTerms *op);
    void (*balance_add)(Device *device, const BalanceTerms *op);
    void (*sort_choices)(Device *device, const SortChoices *op);
    void (*dispatch)(Device *device, const Dispatch *op);
    void (*combine_forward)(Device *device, const Combine *op);
    void (*combine_backward)(Device *device, const Combine *op);
    void (*logit_statistics)(Device *device, const CrossEntropy *op);
    void (*cross_entropy)(Device *device, const CrossEntropy *op);
    void (*score_targets)(Device *device, const CrossEntropy *op);
    void (*distill_statistics)(Device *device, const Distill *op);
    void (*distill)(Device *device, const Distill *op);
    void (*loss_sum)(Device *device, const LossSum *op);
    void (*document_scores)(Device *device, const DocumentScores *op);
    void (*preference_loss)(Device *device, const PreferenceLoss *op);
    void (*square_sum)(Device *device, const SquareSum *op);
    void (*measure)(Device *device, const Measure *op);
    void (*step_decide)(Device *device, const StepDecide *op);
    void (*adamw)(Device *device, const AdamW *op);
    void (*lamb_squares)(Device *device, const AdamW *op);
    void (*muon_momentum)(Device *device, const MuonMomentum *op);
    void (*muon_mix)(Device *device, const MuonMix *op);
    void (*muon_update)(Device *device, const MuonUpdate *op);
} Backend;

/* poll() is called during waits, on the driving thread, for failures that nothing reports by
 * itself. interrupt() is called when the device fails, on whichever thread says so, to end a
 * blocking call; it must not call back into the device. Either may be NULL. */
typedef struct DeviceWatcher {
    Status (*poll)(void *context);
    void *context;
    struct DeviceWatcher *next;
    void (*interrupt)(void *context);
} DeviceWatcher;

struct Device {
    const Backend *backend;
    DeviceSettings settings;
    SpanListener *spans; /* NULL while nobody listens */
    /* The rest belongs to device.c. */
    pthread_mutex_t mutex;
    Failure failure;
    DeviceWatcher *watchers;
    Event *drained;
    int64_t calls;
    bool in_call;
};

/* The back end called `name`; fails if this build lacks it. */
Status backend_find(const char *name, const Backend **backend);

Status device_open(const Backend *backend, const DeviceSettings *settings, Device **device);
/* What device_open() and prepare() would refuse, as far as that is known without a device. */
Status device_check_settings(const Backend *backend, const DeviceSettings *settings,
                             const Workload *workload);
void device_close(Device *device);

/* Keeps `status`, with the calling thread's message, unless a failure is already kept. */
void device_fail(Device *device, Status status);
bool device_failed(Device *device);
/* Polls the watchers and returns the kept failure, if any. */
Status device_check(Device *device);

/* A back end brackets with these each call that may block with no deadline, as a CUDA launch does
 * while the driver's queue is full. If the device has failed, begin returns false and there is no
 * call to end. End keeps `status` as device_fail() does. */
bool device_begin_call(Device *device);
void device_end_call(Device *device, Status status);
/* A number for the call that has begun and not ended, or 0, by which another thread can time it. */
int64_t device_open_call(Device *device);

/* The caller owns `watcher` and removes it before it goes. */
void device_watch(Device *device, DeviceWatcher *watcher);
void device_unwatch(Device *device, DeviceWatcher *watcher);

/* Block the host until an event, a stream or every stream is done, the device fails or the timeout
 * passes. */
Status device_wait_event(Device *device, Event *event);
Status device_wait_stream(Device *device, Stream stream);
Status device_wait_all(Device *device);
