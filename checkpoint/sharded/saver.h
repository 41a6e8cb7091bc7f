/* Saving a checkpoint from all ranks, in the foreground or on a thread.
 *
 * Each rank writes and syncs its shard file in a hidden folder. Once all have, rank 0 writes the
 * manifest, renames the folder and syncs its parent. If
 * any rank fails, all give that save up and nothing else changes. Ranks agree over the control
 * channel, never over the training collectives.
 */
#pragma once

#include <stdatomic.h>

#include "base/json.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/saved_carried.h"
#include "checkpoint/sharded/saved_tokenizer.h"
#include "checkpoint/sharded/shard_output.h"
#include "shard/cluster/control.h"

typedef struct {
    Path folder;
    int64_t step;
    json_t *description;             /* the manifest's other keys; the saver releases it */
    const SavedTokenizer *tokenizer; /* rank 0 writes it; it must outlive the save */
    const SavedCarried *carried;     /* likewise */
    /* On rank 0's saving thread. The first may refuse the save, before it touches the folder and
     * before the commit. The second makes durable what must be if the checkpoint is. */
    Status (*permit)(void *context);
    Status (*secure)(void *context);
    void (*committed)(void *context, int64_t step);
    void *context;
} SaveRequest;

typedef struct {
    ShardOutput output;
    bool background;
    Control *control;
    SaveRequest request;
    double started, stall;
    _Atomic double ended; /* before `started` while a save is under way */
    pthread_t thread;
    bool in_flight;
    /* The rest is the saving thread's until saver_wait(), but for the count. */
    Failure job_failure;
    Failure outcome;    /* of the last save; the same on all ranks */
    int64_t saved_step; /* the last one committed here, or -1 */
    atomic_int failures_in_a_row;
} Saver;

void saver_lay_out(Saver *saver, const ParamGroup *groups, int group_count, bool background,
                   Arena *arena);
/* Waits for a save in flight. If the job has failed, that is only until its next frame. */
void saver_free(Saver *saver);

/* Waits for the save before, and starts this one. In the background it returns once the state has
 * been copied. These two fail only if the job has; a save that failed shows in `outcome`. */
Status saver_start(Saver *saver, Control *control, const SaveRequest *request);
Status saver_wait(Saver *saver);
