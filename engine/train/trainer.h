/* One rank's resources for training or evaluation: the mesh, the model and all their buffers. */
#pragma once

#include "checkpoint/sharded/saver.h"
#include "engine/train/balance.h"
#include "engine/train/companion.h"
#include "shard/parallel/stage_link.h"

/* Steps whose results may be on their way down at once. */
enum { RESULT_SLOTS = 2 };
_Static_assert((int)RESULT_SLOTS < (int)COUNT_SLOTS, "a step's counts last until it is reported");

/* It holds pointers into itself, so it stays where it was laid out. */
typedef struct {
    TrainerConfig config;
    Arena arena;
    Mesh mesh;
    Control *control; /* once it is prepared */
    ShardedModel model;
    Companion companion;
    Feed feed;
    StageLink link;
    Actions actions;      /* of the largest step */
    Actions evaluation;   /* forward only, of a round that is repeated */
    HeadInput *in_flight; /* by pass */
    void *objective_workspace;
    Balance balance;
    Updater updater;
    Saver saver;
    Timeline timeline;
    Statistics statistics;
    TokenFlops token_flops, companion_flops; /* once it is prepared */
    TokenFlops inner_flops;                  /* the part of the first that a dropped token saves */
    double step_flops; /* this rank's share, of the step that was queued last */

    StepTotals *score, *score_result;    /* of an evaluation: on the device, and in host memory */
    StepState *results;                  /* [RESULT_SLOTS] in host memory */
    Event *step_ended[RESULT_SLOTS + 1]; /* one more, for when the oldest began */
} Trainer;

/* Of a decided strategy. */
MeshShape trainer_mesh_shape(const TrainerConfig *config);
/* What a rank allows at least for the libraries and their communicators. */
int64_t trainer_library_bytes(const TrainerConfig *config, const Mesh *mesh, MemoryKind kind);

/* The strategy must be decided. Without a device it only counts. With one, a failure sticks to it.
 */
void trainer_lay_out(Trainer *trainer, const TrainerConfig *config, int rank, Device *device);
/* Readies the device, connects the mesh, and checks both. */
Status trainer_prepare(Trainer *trainer, Control *control, int64_t step);
/* Takes one that is zeroed too. */
void trainer_free(Trainer *trainer);

/* Of the message that enters one of the pipeline's stages, or of the one that comes back. */
int64_t trainer_message_bytes(const Trainer *trainer, int stage, bool backward, int64_t seq_len);

/* Threads that load or save state. */
int trainer_file_threads(const DeviceSettings *device);

LoaderSettings trainer_loader_settings(const Trainer *trainer, const Phase *phase,
                                       int64_t first_step, int64_t last_step);
/* Of a rank, in a step of that many samples. */
int64_t trainer_micro_batches(const Trainer *trainer, int64_t samples);

/* The most tokens of a sequence that the inner blocks see in that step, which has that size. */
int64_t trainer_kept_tokens(const Trainer *trainer, int64_t step, StepSize size);

/* The event of the end of `step`, and its result once that is done. */
Event *trainer_step_end(const Trainer *trainer, int64_t step);
StepState *trainer_result(const Trainer *trainer, int64_t step);
