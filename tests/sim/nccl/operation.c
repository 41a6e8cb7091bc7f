/* What collectives have in common with sends and receives: their place in a stream, and in the
 * order that two ranks must agree on. */
#include <stdlib.h>
#include <string.h>

#include "tests/sim/core/counters.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/nccl/communicator.h"

static const struct {
    const char *name;
    int64_t size;
} TYPES[ncclNumTypes] = {
    [ncclUint8] = {"uint8", 1},  [ncclBfloat16] = {"bf16", 2}, [ncclFloat16] = {"fp16", 2},
    [ncclFloat32] = {"fp32", 4}, [ncclFloat64] = {"fp64", 8},
};

int64_t sim_type_size(int type) {
    if (type < 0 || type >= ncclNumTypes || !TYPES[type].name)
        sim_fatal("NCCL's type %d is not modelled", type);
    return TYPES[type].size;
}

const char *sim_type_name(int type) {
    return TYPES[type].name;
}

const char *sim_call_name(int kind) {
    static const char *const NAMES[] = {
        [SIM_ALL_GATHER] = "ncclAllGather", [SIM_REDUCE_SCATTER] = "ncclReduceScatter",
        [SIM_ALL_REDUCE] = "ncclAllReduce", [SIM_SEND] = "ncclSend",
        [SIM_RECEIVE] = "ncclRecv",
    };
    return NAMES[kind];
}

/* Another process, which may be a peer on several communicators. */
typedef struct {
    int pid;
    int64_t order;
    ncclComm_t transferring; /* of the latest call, if that was a send or a receive */
} Process;

static Process *process_of(int pid) {
    static Process *processes;
    static int count;
    for (int i = 0; i < count; i++)
        if (processes[i].pid == pid)
            return &processes[i];
    processes = sim_reallocate(processes, (count + 1) * sizeof *processes);
    processes[count] = (Process){.pid = pid};
    return &processes[count++];
}

/* Two ranks may group their sends and receives differently, so an unbroken run of those on one
 * communicator counts as one call. */
static int64_t next_order(ncclComm_t communicator, const SimTransfer *transfer) {
    Process *process = process_of(communicator->links[transfer->peer].pid);
    ncclComm_t transferring = sim_call_is_collective(&transfer->out.call) ? NULL : communicator;
    process->order += !transferring || transferring != process->transferring;
    process->transferring = transferring;
    return process->order;
}

ncclResult_t sim_operation_check(const char *function, ncclComm_t communicator, cudaStream_t handle,
                                 SimStream **stream) {
    *stream = sim_stream_find(handle);
    ncclResult_t result = sim_communicator_check(function, communicator);
    if (result)
        return result;
    if (sim_sticky_error || !*stream || communicator->device != sim_device)
        return sim_nccl_refuse(ncclUnhandledCudaError,
                               "%s: the GPU has failed, or the stream is not one of its own",
                               function);
    /* A non-blocking communicator may launch from a thread of its own, after the capture's end. */
    if ((*stream)->capturing)
        sim_fatal("%s: capturing a collective is not modelled", function);
    return ncclSuccess;
}

/* With NCCL_LAUNCH_ORDER_IMPLICIT=1 an operation starts only once the one before it has, whatever
 * their communicators, and so follows all that the other had to wait for. */
static void follow_launch_order(SimStream *stream) {
    static SimPoint start;
    static SimClock clock;
    const char *implicit = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    if (!sim_settings.launch_order || !implicit || strcmp(implicit, "1") != 0)
        return;
    if (start.stream && start.stream != stream)
        sim_stream_wait(stream, start, &clock);
    start = sim_stream_end(stream);
    clock = stream->clock;
}

void *sim_operation_add(ncclComm_t communicator, SimStream *stream, SimRun run,
                        size_t payload_bytes, const SimTransfer *transfers, int count) {
    /* NCCL runs one communicator's operations one after another, whatever their streams. */
    if (communicator->last_end.stream && communicator->last_end.stream != stream)
        sim_stream_wait(stream, communicator->last_end, &communicator->last_clock);
    follow_launch_order(stream);

    SimOperation *operation =
        sim_stream_add(stream, run, payload_bytes + count * sizeof *transfers);
    communicator->last_end = sim_stream_end(stream);
    communicator->last_clock = stream->clock;
    *operation = (SimOperation){.communicator = communicator,
                                .end = communicator->last_end,
                                .transfers = (SimTransfer *)((char *)operation + payload_bytes),
                                .transfer_count = count};
    for (int i = 0; i < count; i++) {
        operation->transfers[i] = transfers[i];
        operation->transfers[i].out.call.order = next_order(communicator, &transfers[i]);
    }
    *(communicator->head ? &communicator->tail->next : &communicator->head) = operation;
    communicator->tail = operation;
    sim_counters.collectives++;
    return operation;
}

/* The real operation would reach its stream at some later time, after whatever the caller might
 * queue there meanwhile. */
ncclResult_t sim_operation_hold(const char *function, ncclComm_t communicator) {
    communicator->phase = SIM_QUEUEING;
    communicator->polls_left = 1;
    communicator->last_end.stream->held_by = function;
    return ncclInProgress;
}

bool sim_transfer_has_turn(const SimOperation *operation, int index) {
    const SimTransfer *transfers = operation->transfers;
    for (int i = index - 1; i >= 0; i--)
        if (transfers[i].socket == transfers[index].socket)
            return sim_message_is_over(&transfers[i].out) && sim_message_is_over(&transfers[i].in);
    return true;
}
