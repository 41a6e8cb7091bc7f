#include "shard/cluster/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/json.h"
#include "base/random.h"

/* Where no port is given it comes from the job's id, below Linux's ephemeral range. */
enum { FIRST_DERIVED_PORT = 15000, DERIVED_PORTS = 14000 };

typedef struct {
    const char *name, *rank, *size, *local_rank, *local_size, *job, *step;
} Launcher;

/* In order of precedence: under `srun torchrun` both sets are there. A batch script has
 * SLURM_PROCID without a step, and is one process, so a launcher is known by its size. */
static const Launcher launchers[] = {
    {"RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", NULL, NULL},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", NULL, "SLURM_JOB_ID",
     "SLURM_STEP_ID"},
};

static const char *variable(const char *name) {
    const char *value = name ? getenv(name) : NULL;
    return value && *value ? value : NULL;
}

/* Leaves `value` alone where the variable is not set. */
static Status read_number(const char *name, int min, int max, int *value) {
    const char *text = variable(name);
    if (!text)
        return OK;
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < min || number > max)
        return fail(ERROR_INPUT, "%s is '%s'; it must be a whole number from %d to %d", name, text,
                    min, max);
    *value = (int)number;
    return OK;
}

static uint64_t hash_variable(uint64_t key, const char *name) {
    for (const char *at = variable(name); at && *at; at++)
        key = random_bits(key, (unsigned char)*at);
    return random_mix(key + 1);
}

Status launch_first_host(const char *list, char *host, int size) {
    int used = 0;
    for (const char *at = list; *at && *at != ',' && used < size - 1; at++) {
        if (*at != '[') {
            host[used++] = *at;
            continue;
        }
        const char *end = strchr(at, ']');
        if (!end || strspn(at + 1, "0123456789") == 0)
            return fail(ERROR_INPUT, "cannot read the host list '%s'; set MASTER_ADDR", list);
        for (at++; *at >= '0' && *at <= '9' && used < size - 1; at++)
            host[used++] = *at;
        at = end;
    }
    host[used] = '\0';
    return OK;
}

static Status find_meeting_point(const Launcher *launcher, Launch *launch) {
    if (launcher->job) {
        launch->token = hash_variable(hash_variable(0, launcher->job), launcher->step);
        launch->port = FIRST_DERIVED_PORT + (int)(launch->token % DERIVED_PORTS);
    }
    TRY(read_number("MASTER_PORT", 1, 65535, &launch->port));
    if (!launch->port)
        return fail(ERROR_INPUT, "MASTER_PORT is not set; give every rank the same free port");

    const char *address = variable("MASTER_ADDR"), *hosts = variable("SLURM_STEP_NODELIST");
    if (!address && launch->local_size == launch->size)
        address = "127.0.0.1";
    if (address)
        snprintf(launch->host, sizeof launch->host, "%s", address);
    else if (hosts && strcmp(launcher->name, "srun") == 0)
        TRY(launch_first_host(hosts, launch->host, sizeof launch->host));
    else
        return fail(ERROR_INPUT, "MASTER_ADDR is not set; give every rank the host of rank 0");
    return OK;
}

Status launch_from_environment(Launch *launch) {
    *launch = (Launch){.launcher = "one process", .size = 1, .local_size = 1, .listener = -1};
    const Launcher *launcher = NULL;
    for (int i = COUNT_OF(launchers) - 1; i >= 0; i--)
        if (variable(launchers[i].size) && variable(launchers[i].rank))
            launcher = &launchers[i];
    if (!launcher) {
        bool half = variable("RANK") || variable("WORLD_SIZE");
        return half ? fail(ERROR_INPUT, "RANK and WORLD_SIZE go together; set both or neither")
                    : OK;
    }
    launch->launcher = variable("TORCHELASTIC_RUN_ID") ? "torchrun" : launcher->name;
    launch->cores_are_own = launcher->job != NULL;
    launch->local_rank = launch->local_size = -1;
    TRY(read_number(launcher->size, 1, MAX_RANKS, &launch->size));
    TRY(read_number(launcher->rank, 0, launch->size - 1, &launch->rank));
    TRY(read_number(launcher->local_rank, 0, MAX_RANKS, &launch->local_rank));
    TRY(read_number(launcher->local_size, 1, launch->size, &launch->local_size));
    const char *agent = variable("TORCHELASTIC_USE_AGENT_STORE");
    launch->agent_store = agent && strcmp(agent, "True") == 0;
    return launch->size > 1 ? find_meeting_point(launcher, launch) : OK;
}

void launch_report_failure(const char *message) {
    const char *path = variable("TORCHELASTIC_ERROR_FILE");
    if (!path)
        return;
    Failure original = {0};
    failure_keep(&original, ERROR_SYSTEM);
    /* Atomically, because half a file crashes the agent and cancels its restarts. */
    (void)json_save(path, json_pack("{s:o, s:I}", "message", json_text(message), "timestamp",
                                    (json_int_t)time(NULL)));
    failure_raise(&original);
}

uint64_t launch_random_token(void) {
    uint64_t token = 0;
    if (getrandom(&token, sizeof token, 0) != sizeof token)
        token = random_bits((uint64_t)time(NULL), (uint64_t)getpid());
    return token;
}
