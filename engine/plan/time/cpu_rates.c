#include "engine/plan/time/cpu_rates.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/host/address_space.h"
#include "base/host/host.h"
#include "base/memory.h"
#include "engine/plan/time/probes.h"

enum { MAX_COPIES = 8, KEY_BYTES = 64 };
static const double BUDGET_SECONDS = 0.4, TIMEOUT_SECONDS = 10;
/* Where each rank has a core left over for its traffic, the two still share the memory. */
static const double SPARE_CORE_CONTENTION = 0.3;

typedef struct {
    char key[KEY_BYTES];
    void *value;
    int64_t bytes;
} Entry;

/* What the copies share. Its entries are their collective's directory. */
typedef struct {
    const TrainerConfig *config;
    ProbeSizes sizes;
    int count;
    pthread_mutex_t mutex;
    pthread_cond_t published;
    Entry *entries;
    int entry_count;
} Team;

typedef struct {
    Team *team;
    int rank;
    pthread_t thread;
    Failure failure;
    double seconds[PROBE_COUNT];
} Member;

static void *copy_of(const void *value, int64_t bytes) {
    return memcpy(NEW(char, bytes), value, (size_t)bytes);
}

static Status publish(void *context, const char *key, const void *value, int64_t bytes) {
    Team *team = context;
    Entry entry = {.value = copy_of(value, bytes), .bytes = bytes};
    snprintf(entry.key, sizeof entry.key, "%s", key);
    pthread_mutex_lock(&team->mutex);
    APPEND(team->entries, team->entry_count) = entry;
    pthread_cond_broadcast(&team->published);
    pthread_mutex_unlock(&team->mutex);
    return OK;
}

static Status lookup(void *context, const char *key, void **value, int64_t *bytes) {
    Team *team = context;
    double deadline = clock_now() + TIMEOUT_SECONDS;
    *value = NULL;
    pthread_mutex_lock(&team->mutex);
    for (int i = 0; !*value && (i < team->entry_count ||
                                clock_wait(&team->published, &team->mutex, deadline));) {
        const Entry *entry = i < team->entry_count ? &team->entries[i++] : NULL;
        if (entry && strcmp(entry->key, key) == 0) {
            *value = copy_of(entry->value, entry->bytes);
            *bytes = entry->bytes;
        }
    }
    pthread_mutex_unlock(&team->mutex);
    return *value ? OK : fail(ERROR_TIMEOUT, "one of the threads did not start");
}

static Status time_probes(Member *member) {
    Team *team = member->team;
    Status status;
    Device *device = NULL;
    Collective *peers = NULL;
    DeviceSettings settings = {.threads = team->config->device.threads, .timeout = TIMEOUT_SECONDS};
    TRY(device_open(team->config->backend, &settings, &device));
    if (team->count > 1)
        TRY_OR_DONE(collective_create(&(CollectiveSettings){.device = device,
                                                            .stream = STREAM_COMPUTE,
                                                            .rank = member->rank,
                                                            .size = team->count,
                                                            .address = "127.0.0.1",
                                                            .one_host = true,
                                                            .directory = {team, publish, lookup}},
                                      &peers));
    status = probes_time(device, peers, &team->sizes, BUDGET_SECONDS, member->seconds);
done:
    collective_destroy(peers);
    device_close(device);
    return status;
}

static void *run_member(void *argument) {
    Member *member = argument;
    failure_keep(&member->failure, time_probes(member));
    return NULL;
}

/* Gives each probe's seconds on the mean copy. */
static Status time_team(Team *team, double seconds[PROBE_COUNT]) {
    Member *members = NEW(Member, team->count);
    Failure failure = {0};
    int started = 0;
    for (; started < team->count; started++) {
        members[started] = (Member){.team = team, .rank = started};
        if (pthread_create(&members[started].thread, NULL, run_member, &members[started]) != 0)
            break;
    }
    if (started < team->count)
        failure_keep(&failure, fail(ERROR_SYSTEM, "cannot start a thread"));
    for (Member *member = members; member < members + started; member++) {
        pthread_join(member->thread, NULL);
        failure_keep(&failure, failure_raise(&member->failure));
        for (Probe probe = 0; probe < PROBE_COUNT; probe++)
            seconds[probe] += member->seconds[probe] / started;
    }
    free(members);
    return failure_raise(&failure);
}

/* What is left of a probe's time beside what its operations would take if they were empty. */
static double net_seconds(double seconds, int operations, double each) {
    return fmax(seconds - operations * each, seconds / 2);
}

/* Two matmuls give the two rates. The usual one is always met, and at most half of its time is put
 * down to its bytes, since the two may be too much alike to tell. */
static void fit_matmuls(const ProbeWork *work, const double *seconds, Hardware *hardware) {
    Load usual = work[PROBE_MATMUL].load, thin = work[PROBE_THIN_MATMUL].load;
    double usual_seconds = seconds[PROBE_MATMUL], ratio = thin.flops / usual.flops;
    double a_byte =
        (seconds[PROBE_THIN_MATMUL] - ratio * usual_seconds) / (thin.bytes - ratio * usual.bytes);
    double share = fmin(fmax(a_byte * usual.bytes / usual_seconds, 0.01), 0.5);
    hardware->memory.operands = usual.bytes / (share * usual_seconds);
    hardware->matmul_flops = hardware->matmul_f32_flops =
        usual.flops / ((1 - share) * usual_seconds);
}

static void fit(const Team *team, double seconds[PROBE_COUNT], Hardware *hardware) {
    ProbeWork work[PROBE_COUNT];
    for (Probe probe = 0; probe < PROBE_COUNT; probe++) {
        work[probe] = probe_work(&team->sizes, probe);
        if (probe < PROBE_LATENCY)
            seconds[probe] =
                net_seconds(seconds[probe], work[probe].operations, hardware->operation_seconds);
    }
    fit_matmuls(work, seconds, hardware);
    hardware->memory.activations = work[PROBE_SWEEPS].load.bytes / seconds[PROBE_SWEEPS];
    hardware->memory.state = work[PROBE_STATE].load.bytes / seconds[PROBE_STATE];
    hardware->pcie_bandwidth = hardware->memory.state / 2; /* a copy reads and writes */
    hardware->attention_flops = work[PROBE_ATTENTION].load.flops / seconds[PROBE_ATTENTION];
    if (work[PROBE_DELTA].load.flops > 0)
        hardware->delta_flops = work[PROBE_DELTA].load.flops / seconds[PROBE_DELTA];
    if (team->count == 1)
        return;
    int hops = team->count - 1;
    double latency = seconds[PROBE_LATENCY] / work[PROBE_LATENCY].operations;
    hardware->link = (LinkRate){
        hops * work[PROBE_BANDWIDTH].load.bytes /
            net_seconds(seconds[PROBE_BANDWIDTH], work[PROBE_BANDWIDTH].operations, latency),
        latency / hops};
}

Status cpu_rates_measure(const TrainerConfig *config, int node_ranks, Hardware *hardware) {
    *hardware = hardware_nominal_cpu(config->device.threads);
    if (address_space_limit().name) /* OpenMP ends the process if it cannot start a thread */
        return fail(ERROR_SYSTEM, "%s leaves no sure room for it", address_space_limit().name);
    int cores = host_cores(), threads = config->device.threads;
    int copies = (int)min64(min64(node_ranks, MAX_COPIES), max64(cores / threads, 2));
    Team team = {.config = config,
                 .sizes = probe_sizes(config, copies),
                 .count = copies,
                 .mutex = PTHREAD_MUTEX_INITIALIZER};
    clock_condition_init(&team.published);
    double seconds[PROBE_COUNT] = {0};
    Status status = time_team(&team, seconds);
    for (int i = 0; i < team.entry_count; i++)
        free(team.entries[i].value);
    free(team.entries);
    pthread_cond_destroy(&team.published);
    malloc_trim(0);
    TRY(status);

    /* Ranks beyond the cores take turns. */
    double crowding =
        fmax((double)node_ranks * threads / (double)max64(cores, (int64_t)copies * threads), 1);
    for (Probe probe = 0; probe < PROBE_COUNT; probe++)
        seconds[probe] *= crowding;
    fit(&team, seconds, hardware);
    hardware->contention = cores >= node_ranks * (threads + 1) ? SPARE_CORE_CONTENTION : 1;
    return OK;
}
