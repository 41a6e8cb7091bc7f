/* Who this process is in its job, and where rank 0 will be: from a launcher's variables, or from
 * starting the ranks here. */
#pragma once

#include <stdint.h>

#include "base/path.h"

enum { MAX_RANKS = 65536, ANY_RANK = -1 };

/* What tells jobs apart where their launcher gives no id. The ranks of one job may have different
 * working directories, so either form of the folder may be the one that they share. Jobs in
 * different places may type the same too, and then differ in their flags. */
typedef struct {
    uint64_t command, flags, folder_as_typed; /* hashes */
    char folder[320]; /* from the root; empty if there is none, or it is longer */
} JobMark;

typedef struct {
    const char *launcher; /* for messages */
    int rank, size;
    int local_rank, local_size; /* -1 where the launcher does not say: host names then decide */
    bool shares_hosts;          /* it is known that some host has several of these processes */
    bool counts_hosts;          /* it is known that each of them stands for a host */
    const char *nproc;          /* PET_NPROC_PER_NODE, unless torchrun has acted on it; or NULL */
    char host[256];             /* where to meet */
    int port;
    bool agent_store; /* torchrun's agent holds the port, and serves a key-value store on it */
    int listener;     /* rank 0's socket if it is already open, else -1 */
    uint64_t token;   /* tells this job's ranks from another's */
    JobMark mark;     /* the caller sets it */
} Launch;

/* Kubeflow's variables, else torchrun's or the bare ones, else mpirun's, else srun's, else a job of
 * one rank. */
Status launch_from_environment(Launch *launch);
/* Why a signal that pre-empts this job may not let it save, and what to do; NULL if nothing is
 * known against it. Call it before forking. */
const char *launch_signal_hazard(void);
/* `folder` is NULL for a command that has none. `flags` is a hash of those that ranks have alike.
 */
JobMark launch_mark(const char *command, const char *folder, uint64_t flags);
/* `path` from the root. It is not looked up, since NFS would remember that it is not there yet. */
Path launch_rooted_path(const char *path);

/* Forks `ranks` processes that meet on loopback; call it before any thread or device exists. It
 * returns in each of them. The caller itself stays inside to pass signals on and wait for them, and
 * then exits with their status. */
Status launch_local_ranks(int ranks, Launch *launch);
/* The same for one host of several: `launch` has a rank for each host, and becomes that of a job
 * with `ranks` on each. */
Status launch_host_ranks(int ranks, Launch *launch);

/* The first host of a Slurm list such as "node[001,007-015],host2". */
Status launch_first_host(const char *list, char *host, int size);

/* Where torchrun asked for one, leaves the cause of a failure for it to print. */
void launch_report_failure(const char *message);

uint64_t launch_random_token(void);
