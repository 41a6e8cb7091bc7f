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

/* torchrun's, which Kubeflow's variables are meant for. */
enum { DEFAULT_PET_PORT = 29500 };

/* The names of a launcher's variables. */
typedef struct {
    const char *name, *rank, *size, *local_rank, *local_size, *hosts, *job, *step;
} Launcher;

/* In order of precedence: under `srun torchrun` both sets are there. A batch script has
 * SLURM_PROCID without a step, and is one process, so a launcher is known by its size. */
static const Launcher launchers[] = {
    {.name = "RANK and WORLD_SIZE",
     .rank = "RANK",
     .size = "WORLD_SIZE",
     .local_rank = "LOCAL_RANK",
     .local_size = "LOCAL_WORLD_SIZE"},
    {.name = "mpirun",
     .rank = "OMPI_COMM_WORLD_RANK",
     .size = "OMPI_COMM_WORLD_SIZE",
     .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .job = "PMIX_NAMESPACE",
     .step = "OMPI_MCA_ess_base_jobid"},
    {.name = "srun",
     .rank = "SLURM_PROCID",
     .size = "SLURM_STEP_NUM_TASKS",
     .local_rank = "SLURM_LOCALID",
     .hosts = "SLURM_STEP_NUM_NODES",
     .job = "SLURM_JOB_ID",
     .step = "SLURM_STEP_ID"},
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

static uint64_t hash_text(uint64_t key, const char *text) {
    for (const char *at = text; at && *at; at++)
        key = random_bits(key, (unsigned char)*at);
    return random_mix(key + 1);
}

/* "run", "run/" and "./run" are typed alike. */
static uint64_t hash_path(const char *path) {
    uint64_t key = path[0] == '/';
    for (const char *at = path; *(at += strspn(at, "/")); at += strcspn(at, "/")) {
        Path part = path_format("%.*s", (int)strcspn(at, "/"), at);
        if (strcmp(part.text, ".") != 0)
            key = hash_text(key, part.text);
    }
    return key;
}

Path launch_rooted_path(const char *path) {
    char working[PATH_MAX];
    bool is_relative = path[0] != '/' && getcwd(working, sizeof working);
    return is_relative ? path_join(working, path) : path_format("%s", path);
}

JobMark launch_mark(const char *command, const char *folder, uint64_t flags) {
    JobMark mark = {.command = hash_text(0, command), .flags = flags};
    if (!folder)
        return mark;
    mark.folder_as_typed = hash_path(folder);
    Path rooted = launch_rooted_path(folder);
    if (strlen(rooted.text) < sizeof mark.folder)
        memcpy(mark.folder, rooted.text, strlen(rooted.text) + 1);
    return mark;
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
        launch->token = hash_text(hash_text(0, variable(launcher->job)), variable(launcher->step));
        launch->port = FIRST_DERIVED_PORT + (int)(launch->token % DERIVED_PORTS);
    } else if (variable("TORCHELASTIC_RUN_ID")) {
        launch->token = hash_text(0, variable("TORCHELASTIC_RUN_ID"));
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

/* torchrun takes "N" or "MIN:MAX". */
static Status read_pod_count(int *count) {
    const char *text = variable("PET_NNODES"), *colon = strchr(text, ':');
    if (!colon)
        return read_number("PET_NNODES", 1, MAX_RANKS, count);
    long most = strtol(colon + 1, NULL, 10);
    if (most < 1 || most > MAX_RANKS || strcmp(text, path_format("%ld:%ld", most, most).text) != 0)
        return fail(ERROR_INPUT,
                    "PET_NNODES is '%s'; Tessera does not start an elastic job itself. Give one "
                    "number, or run it under torchrun --no-python",
                    text);
    *count = (int)most;
    return OK;
}

static const char *first_set(const char *name, const char *otherwise) {
    return variable(name) ? name : otherwise;
}

/* A PyTorchJob also sets RANK, to the pod's, and WORLD_SIZE, to the number of pods or of ranks. */
static Status read_pods(Launch *launch) {
    launch->launcher = "PET_NNODES";
    launch->counts_hosts = true;
    launch->port = DEFAULT_PET_PORT;
    TRY(read_pod_count(&launch->size));
    const char *rank = first_set("PET_NODE_RANK", "RANK"),
               *address = variable(first_set("PET_MASTER_ADDR", "MASTER_ADDR"));
    TRY(read_number(rank, 0, launch->size - 1, &launch->rank));
    if (launch->size == 1)
        return OK;
    if (!variable(rank) || !address)
        return fail(ERROR_INPUT, "PET_NNODES is %d, and %s is not set; %s", launch->size,
                    variable(rank) ? "PET_MASTER_ADDR" : "PET_NODE_RANK",
                    variable("PET_RDZV_ENDPOINT")
                        ? "to meet at PET_RDZV_ENDPOINT, run Tessera under torchrun --no-python"
                        : "give each host its number and the address of host 0");
    snprintf(launch->host, sizeof launch->host, "%s", address);
    return read_number(first_set("PET_MASTER_PORT", "MASTER_PORT"), 1, 65535, &launch->port);
}

static Status check_alone(void) {
    if (variable("RANK") || variable("WORLD_SIZE"))
        return fail(ERROR_INPUT, "RANK and WORLD_SIZE go together; set both or neither");
    if (variable("PET_NODE_RANK") && strcmp(variable("PET_NODE_RANK"), "0") != 0)
        return fail(ERROR_INPUT, "PET_NODE_RANK is set without PET_NNODES; set both or neither");
    return OK;
}

static long number_in(const char *name) {
    return variable(name) ? strtol(variable(name), NULL, 10) : 0;
}

/* The PET_ variables stay set under whatever a pod has started its ranks with. A PyTorchJob of one
 * pod sets WORLD_SIZE to 1, or to PET_NPROC_PER_NODE. */
static bool is_started_in_pod(void) {
    long pods = number_in("PET_NNODES"), world = number_in("WORLD_SIZE");
    return (variable("RANK") && variable("LOCAL_RANK")) ||
           (pods > 0 && number_in("OMPI_COMM_WORLD_SIZE") > pods) ||
           (pods == 1 && variable("RANK") && world > 1 && world != number_in("PET_NPROC_PER_NODE"));
}

Status launch_from_environment(Launch *launch) {
    *launch = (Launch){.launcher = "one process", .size = 1, .local_size = 1, .listener = -1};
    if (!is_started_in_pod()) {
        launch->nproc = variable("PET_NPROC_PER_NODE");
        if (variable("PET_NNODES"))
            return read_pods(launch);
    }
    const Launcher *launcher = NULL;
    for (int i = COUNT_OF(launchers) - 1; i >= 0; i--)
        if (variable(launchers[i].size) && variable(launchers[i].rank))
            launcher = &launchers[i];
    if (!launcher)
        return check_alone();
    launch->launcher = variable("TORCHELASTIC_RUN_ID") ? "torchrun" : launcher->name;
    launch->local_rank = launch->local_size = -1;
    TRY(read_number(launcher->size, 1, MAX_RANKS, &launch->size));
    TRY(read_number(launcher->rank, 0, launch->size - 1, &launch->rank));
    TRY(read_number(launcher->local_rank, 0, MAX_RANKS, &launch->local_rank));
    TRY(read_number(launcher->local_size, 1, launch->size, &launch->local_size));
    int hosts = launch->size;
    TRY(read_number(launcher->hosts, 1, MAX_RANKS, &hosts));
    launch->shares_hosts = launch->local_size > 1 || hosts < launch->size;
    const char *agent = variable("TORCHELASTIC_USE_AGENT_STORE");
    launch->agent_store = agent && strcmp(agent, "True") == 0;
    return launch->size > 1 ? find_meeting_point(launcher, launch) : OK;
}

const char *launch_signal_hazard(void) {
    if (variable("OMPI_COMM_WORLD_SIZE"))
        return "mpirun kills its ranks within a second of passing SIGTERM on, which may be too "
               "soon to save; stop the job with SIGUSR1";
    if (!variable("SLURM_JOB_ID"))
        return NULL;
    if (variable("TORCHELASTIC_RUN_ID")) {
        const char *handled = variable("TORCHELASTIC_SIGNALS_TO_HANDLE");
        return handled && strstr(handled, "SIGUSR1")
                   ? NULL
                   : "sbatch --signal=USR1 would kill torchrun before the ranks save; give "
                     "torchrun "
                     "--signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGUSR1, or use --signal=TERM";
    }
    const char *script = variable("SLURM_TASK_PID");
    if (variable("SLURM_STEP_ID") || !script || strtol(script, NULL, 10) == getpid())
        return NULL;
    return "without srun, sbatch --signal does not reach this process; start it with srun, or with "
           "exec and --signal=B:USR1@300";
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
