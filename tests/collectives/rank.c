#include "tests/collectives/rank.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"

#define MEMORY_BYTES (4 * MIB)
enum { TIMEOUT_SECONDS = 60, DEADLINE_SECONDS = 2 * TIMEOUT_SECONDS };

void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s does not hold; the last error was \"%s\"\n", file, line, condition,
            error_message());
    _exit(1);
}

static Status publish(void *context, const char *key, const void *value, int64_t bytes) {
    const Rank *rank = context;
    for (int peer = 0; peer < rank->size; peer++)
        control_send(rank->control, peer, key, value, bytes);
    return OK;
}

static Status lookup(void *context, const char *key, void **value, int64_t *bytes) {
    const Rank *rank = context;
    return control_receive(rank->control, ANY_RANK, key, value, bytes);
}

/* NCCL lets ranks share a GPU only if it takes them for different hosts. */
static void pose_as_own_host(int index) {
    char host[32];
    snprintf(host, sizeof host, "rank-%d", index);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_NVLS_ENABLE", "0", 1);
}

static void start_afresh(Rank *rank) {
    Device *device = rank->device;
    device->backend->zero(device, rank->collective->stream, rank->memory, MEMORY_BYTES);
    CHECK(device_wait_all(device) == OK);
    memset(rank->expected, 0, MEMORY_BYTES);
    rank->used = 0;
}

static void open_rank(Rank *rank, const char *backend_name, const Launch *launch) {
    *rank =
        (Rank){.index = launch->rank, .size = launch->size, .expected = NEW(char, MEMORY_BYTES)};
    const Backend *backend;
    int devices;
    CHECK(backend_find(backend_name, &backend) == OK && backend->count(&devices) == OK);
    if (devices < rank->size)
        pose_as_own_host(rank->index);
    CHECK(control_open(launch, TIMEOUT_SECONDS, &rank->control) == OK);
    DeviceSettings wanted = {.local_rank = rank->index, .threads = 1, .timeout = TIMEOUT_SECONDS};
    CHECK(device_open(backend, &wanted, &rank->device) == OK);
    CHECK(backend->allocate(rank->device, MEMORY_DEVICE, MEMORY_BYTES, (void **)&rank->memory) ==
          OK);
    CHECK(backend->allocate(rank->device, MEMORY_HOST, MEMORY_BYTES, (void **)&rank->pinned) == OK);
    CollectiveSettings settings = {.device = rank->device,
                                   .stream = STREAM_EXCHANGE,
                                   .rank = rank->index,
                                   .size = rank->size,
                                   .address = "127.0.0.1",
                                   .one_host = true,
                                   .directory = {rank, publish, lookup}};
    CHECK(collective_create(&settings, &rank->collective) == OK);
    start_afresh(rank);
    CHECK(control_barrier(rank->control, "connected") == OK);
}

void rank_leave_job(Rank *rank) {
    CHECK(control_conclude(rank->control, OK) == OK);
    control_close(rank->control);
    rank->control = NULL;
}

static void close_rank(Rank *rank) {
    Device *device = rank->device;
    if (rank->control)
        rank_leave_job(rank);
    bool failed = device_failed(device);
    collective_destroy(rank->collective);
    CHECK(failed || device_check(device) == OK);
    device->backend->release(device, MEMORY_DEVICE, rank->memory);
    device->backend->release(device, MEMORY_HOST, rank->pinned);
    device_close(device);
    free(rank->expected);
}

bool ranks_run(const char *backend, int size, void (*body)(Rank *rank)) {
    fflush(stdout);
    pid_t launcher = fork();
    CHECK(launcher >= 0);
    if (launcher == 0) {
        Launch launch;
        Rank rank;
        CHECK(launch_local_ranks(size, &launch) == OK);
        alarm(DEADLINE_SECONDS);
        open_rank(&rank, backend, &launch);
        body(&rank);
        close_rank(&rank);
        exit(0);
    }
    int status;
    return waitpid(launcher, &status, 0) == launcher && status == 0;
}

/* Returns the message's offset. */
static int64_t expect_message(Rank *rank, int from, int to, int label, int64_t bytes) {
    int64_t offset = rank->used;
    rank->used += bytes;
    CHECK(rank->used <= MEMORY_BYTES);
    uint64_t key = random_key((uint64_t)label, (uint64_t)from * MAX_RANKS + (uint64_t)to);
    for (int64_t i = 0; i < bytes; i++)
        rank->expected[offset + i] = (char)(random_bits(key, (uint64_t)i) | 1);
    return offset;
}

void *rank_outgoing(Rank *rank, int to, int label, int64_t bytes) {
    int64_t offset = expect_message(rank, rank->index, to, label, bytes);
    memcpy(rank->pinned + offset, rank->expected + offset, (size_t)bytes);
    Copy upload = {COPY_TO_DEVICE, rank->memory + offset, rank->pinned + offset, bytes};
    if (bytes > 0)
        rank->device->backend->copy(rank->device, rank->collective->stream, &upload);
    return upload.to;
}

void *rank_incoming(Rank *rank, int from, int label, int64_t bytes) {
    return rank->memory + expect_message(rank, from, rank->index, label, bytes);
}

/* Each part is its rank's message to itself. */
void *rank_gathered(Rank *rank, int label, int64_t bytes) {
    char *whole = rank->memory + rank->used;
    for (int peer = 0; peer < rank->size; peer++)
        if (peer == rank->index)
            rank_outgoing(rank, peer, label, bytes);
        else
            expect_message(rank, peer, peer, label, bytes);
    return whole;
}

void rank_verify(Rank *rank) {
    Stream stream = rank->collective->stream;
    Copy download = {COPY_TO_HOST, rank->pinned, rank->memory, MEMORY_BYTES};
    rank->device->backend->copy(rank->device, stream, &download);
    CHECK(device_wait_stream(rank->device, stream) == OK);
    CHECK(memcmp(rank->pinned, rank->expected, MEMORY_BYTES) == 0);
    start_afresh(rank);
}
