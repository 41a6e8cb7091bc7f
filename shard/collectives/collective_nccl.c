/* Collectives through NCCL.
 *
 * Communicators are non-blocking, since only those can be aborted safely. Any call on one may
 * return before it has taken effect, and a collective is not in its stream until then, so each call
 * is followed by a wait, with a deadline, for the communicator to settle. That wait is for NCCL's
 * host side only: the GPU's work stays asynchronous.
 */
#include <nccl.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "kernels/cuda/runtime.h"
#include "shard/collectives/collective.h"

/* NCCL_LAUNCH_ORDER_IMPLICIT came in 2.26, whose non-blocking communicators are reported to hang.
 * cmake/Cuda.cmake requires the same of the header. */
enum { OLDEST_VERSION = NCCL_VERSION(2, 27, 3) };

static const char ID_KEY[] = "nccl-id";

/* An abort that takes longer is left behind, to end with the process. */
static const double ABORT_SECONDS = 10;

typedef struct Group {
    Collective base;
    ncclComm_t communicator; /* NULL once aborted */
    void **registrations;    /* NCCL's handles */
    int registration_count;
    DeviceWatcher watcher;
    struct Group *next;
} Group;

/* All that this thread drives, because they must be aborted together. */
static _Thread_local Group *groups;

static bool is_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

static Status nccl_status(const Group *group, ncclResult_t result, const char *what) {
    if (is_accepted(result))
        return OK;
    Status status = result == ncclRemoteError   ? ERROR_PEER
                    : result == ncclSystemError ? ERROR_SYSTEM
                                                : ERROR_DEVICE;
    const char *detail = ncclGetLastError(group->communicator);
    return fail(status, "NCCL, %s: %s; %s", what, ncclGetErrorString(result),
                detail && *detail ? detail : "NCCL_DEBUG=WARN shows more");
}

static ncclResult_t state_of(const Group *group) {
    ncclResult_t state = ncclSuccess;
    if (!group->communicator)
        return state;
    ncclResult_t result = ncclCommGetAsyncError(group->communicator, &state);
    return result == ncclSuccess ? state : result;
}

static Status poll_group(void *group) {
    return nccl_status(group, state_of(group), "in a running collective");
}

/* Waits for the call that returned `result` to take effect. */
static Status settle(const Group *group, ncclResult_t result, const char *what) {
    Device *device = group->base.device;
    TRY(nccl_status(group, result, what));
    for (double began = clock_now(); (result = state_of(group)) == ncclInProgress;) {
        TRY(device_check(device));
        if (clock_now() - began > device->settings.timeout)
            return fail(ERROR_TIMEOUT,
                        "NCCL, %s: no answer from the other ranks in %g s; check the network and "
                        "NCCL_SOCKET_IFNAME, or raise --timeout",
                        what, device->settings.timeout);
        cuda_pause(began);
    }
    return nccl_status(group, result, what);
}

/* NCCL reads these once, when it is first used. */
static void configure(const CollectiveSettings *settings) {
    static bool done;
    if (done)
        return;
    done = true;
    /* Kernels of several communicators are in flight at once, on different streams, and deadlock
     * unless they start in the same order on every rank. */
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
    if (settings->one_host)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    /* Sums made inside an NVSwitch have no promised order. */
    if (settings->device->settings.deterministic)
        setenv("NCCL_NVLS_ENABLE", "0", 0);
}

static Status share_id(const Group *group, const Directory *directory, ncclUniqueId *id) {
    if (group->base.rank == 0) {
        TRY(nccl_status(group, ncclGetUniqueId(id), "making a group's id"));
        return directory->publish(directory->context, ID_KEY, id, sizeof *id);
    }
    void *value;
    int64_t bytes;
    TRY(directory->lookup(directory->context, ID_KEY, &value, &bytes));
    if (bytes == sizeof *id)
        memcpy(id, value, sizeof *id);
    free(value);
    if (bytes != sizeof *id)
        return fail(ERROR_PEER, "NCCL's id has the wrong size; run the same build on every rank");
    return OK;
}

static Status join(Group *group, const CollectiveSettings *settings) {
    int version;
    configure(settings);
    TRY(nccl_status(group, ncclGetVersion(&version), "asking for the version"));
    if (version < OLDEST_VERSION)
        return fail(ERROR_DEVICE,
                    "NCCL %d.%d.%d is too old to overlap collectives without hanging; install "
                    "2.27.3 or later",
                    version / 10000, version / 100 % 100, version % 100);
    ncclUniqueId id;
    TRY(share_id(group, &settings->directory, &id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    /* NCCL itself puts NCCL_MAX_CTAS first, but would refuse or lower a minimum above the cap. */
    if (settings->channels > 0 && !getenv("NCCL_MIN_CTAS"))
        config.maxCTAs = settings->channels;
    ncclResult_t result =
        ncclCommInitRankConfig(&group->communicator, settings->size, id, settings->rank, &config);
    return settle(group, result, "joining a group");
}

typedef struct {
    ncclComm_t communicator;
    int gpu;
} Abort;

/* A new thread is on GPU 0, where any CUDA call would make this rank a second context. */
static void *abort_communicator(void *argument) {
    Abort *order = argument;
    (void)cudaSetDevice(order->gpu);
    (void)ncclCommAbort(order->communicator);
    free(order);
    return NULL;
}

/* An abort waits for the whole device, and so for any other communicator's kernel that is stuck on
 * a dead rank. They are therefore all aborted at once, each on its own thread. */
static void abort_all(void) {
    pthread_t *threads = NULL;
    int64_t count = 0;
    for (Group *group = groups; group; group = group->next) {
        pthread_t thread;
        Abort *order = NEW(Abort, 1);
        *order = (Abort){group->communicator, cuda_device(group->base.device)->gpu};
        if (group->communicator && pthread_create(&thread, NULL, abort_communicator, order) == 0)
            APPEND(threads, count) = thread;
        else
            free(order);
        group->communicator = NULL;
    }
    for (double began = clock_now(); count > 0; cuda_pause(began))
        if (pthread_tryjoin_np(threads[count - 1], NULL) == 0)
            count--;
        else if (clock_now() - began > ABORT_SECONDS)
            pthread_detach(threads[--count]);
    free(threads);
}

static void forget(Group *group) {
    Group **link = &groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    free(group->registrations);
    free(group);
}

static Status create(const CollectiveSettings *settings, Collective **collective) {
    Group *group = NEW(Group, 1);
    group->base = (Collective){.device = settings->device, .rank = settings->rank};
    group->next = groups;
    groups = group;
    Status status = join(group, settings);
    if (status != OK) {
        device_fail(settings->device, status);
        abort_all();
        forget(group);
        return status;
    }
    group->watcher = (DeviceWatcher){.poll = poll_group, .context = group};
    device_watch(settings->device, &group->watcher);
    *collective = &group->base;
    return OK;
}

/* NCCL only notes the range here, and maps it for the peers at its first use.
 *
 * Between hosts nothing is registered. With GPUDirect RDMA, a large call in a registered buffer can
 * hang for good if it follows a small one (in releases up to 2.32; see docs/gpu.md). A block's
 * parameter groups are gathered in just such turns. */
static Status add_buffer(Collective *collective, void *buffer, int64_t bytes) {
    Group *group = (Group *)collective;
    if (collective->near < collective->size)
        return OK;
    void *handle = NULL;
    TRY(nccl_status(group, ncclCommRegister(group->communicator, buffer, (size_t)bytes, &handle),
                    "registering a buffer"));
    if (!handle)
        return fail(ERROR_INPUT, "NCCL's settings, such as NCCL_LOCAL_REGISTER=0, turn it off");
    APPEND(group->registrations, group->registration_count) = handle;
    return OK;
}

/* Even on a non-blocking communicator, each waits for the peers to unmap the buffer. After a
 * failure, the abort takes them. */
static void drop_buffers(Collective *collective) {
    Group *group = (Group *)collective;
    if (group->registration_count == 0 || device_wait_all(collective->device) != OK)
        return;
    while (group->registration_count > 0 && device_begin_call(collective->device)) {
        void *handle = group->registrations[--group->registration_count];
        device_end_call(collective->device,
                        nccl_status(group, ncclCommDeregister(group->communicator, handle),
                                    "releasing a buffer"));
    }
}

static void destroy(Collective *collective) {
    Group *group = (Group *)collective;
    Device *device = collective->device;
    drop_buffers(collective);
    device_unwatch(device, &group->watcher);
    if (!device_failed(device))
        device_fail(device,
                    settle(group, ncclCommFinalize(group->communicator), "closing a group"));
    if (device_failed(device))
        abort_all();
    else
        (void)ncclCommDestroy(group->communicator);
    forget(group);
}

static ncclDataType_t type_of(DType dtype) {
    static const ncclDataType_t types[] = {[DTYPE_F32] = ncclFloat32,
                                           [DTYPE_BF16] = ncclBfloat16,
                                           [DTYPE_F16] = ncclFloat16,
                                           [DTYPE_F64] = ncclFloat64};
    return types[dtype];
}

/* Even a non-blocking communicator's calls enter CUDA's driver, where they may block. They are
 * therefore timed as a launch is, and the wait that follows has its own deadline. */
static void end_call(const Group *group, ncclResult_t result, const char *what) {
    device_end_call(group->base.device, OK);
    device_fail(group->base.device, settle(group, result, what));
}

static void all_gather(Collective *collective, DType dtype, int64_t count, const void *part,
                       void *whole) {
    const Group *group = (Group *)collective;
    cudaStream_t stream = cuda_stream(collective->device, collective->stream);
    if (!device_begin_call(collective->device))
        return;
    ncclResult_t result =
        ncclAllGather(part, whole, (size_t)count, type_of(dtype), group->communicator, stream);
    end_call(group, result, "starting an all-gather");
}

static void reduce_scatter(Collective *collective, DType dtype, int64_t count, const void *whole,
                           void *part) {
    const Group *group = (Group *)collective;
    cudaStream_t stream = cuda_stream(collective->device, collective->stream);
    if (!device_begin_call(collective->device))
        return;
    ncclResult_t result = ncclReduceScatter(whole, part, (size_t)count, type_of(dtype), ncclSum,
                                            group->communicator, stream);
    end_call(group, result, "starting a reduce-scatter");
}

static void all_reduce(Collective *collective, Reduction reduction, DType dtype, int64_t count,
                       void *buffer) {
    const Group *group = (Group *)collective;
    cudaStream_t stream = cuda_stream(collective->device, collective->stream);
    if (!device_begin_call(collective->device))
        return;
    ncclResult_t result =
        ncclAllReduce(buffer, buffer, (size_t)count, type_of(dtype),
                      reduction == REDUCE_MAX ? ncclMax : ncclSum, group->communicator, stream);
    end_call(group, result, "starting an all-reduce");
}

/* To NCCL a transfer of no bytes is a handshake, which would connect the two ranks for nothing. */
static ncclResult_t post(const Group *group, const Transfer *transfer, cudaStream_t stream) {
    size_t bytes = (size_t)transfer->bytes;
    if (bytes == 0)
        return ncclSuccess;
    if (transfer->sending)
        return ncclSend(transfer->data, bytes, ncclUint8, transfer->peer, group->communicator,
                        stream);
    return ncclRecv(transfer->data, bytes, ncclUint8, transfer->peer, group->communicator, stream);
}

static void transfer(Collective *collective, const Transfer *transfers, int count) {
    const Group *group = (Group *)collective;
    cudaStream_t stream = cuda_stream(collective->device, collective->stream);
    if (!device_begin_call(collective->device))
        return;
    ncclResult_t result = ncclGroupStart();
    if (is_accepted(result)) {
        for (int i = 0; i < count && is_accepted(result); i++)
            result = post(group, &transfers[i], stream);
        /* Also after a failure: an open group would take in this thread's later calls. */
        ncclResult_t ended = ncclGroupEnd();
        result = is_accepted(result) ? ended : result;
    }
    end_call(group, result, "starting sends and receives");
}

const CollectiveBackend nccl_backend = {create,     destroy,  all_gather, reduce_scatter,
                                        all_reduce, transfer, add_buffer, drop_buffers};
