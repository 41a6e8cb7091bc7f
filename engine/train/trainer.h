/* One rank's share of a training job: all its buffers, and the step that runs on them. */
#pragma once

#include "checkpoint/sharded/saver.h"
#include "data/sampling/loader.h"
#include "engine/cli/options/options.h"
#include "engine/telemetry/timeline.h"
#include "engine/train/update.h"
#include "models/units/decoder.h"
#include "shard/parallel/gatherer.h"

/* What decides the buffers. In `options`, the mesh, the micro-batch, recomputation and the save
 * mode are not AUTO. */
typedef struct {
    const Options *options;
    const ModelConfig *config;
    const TensorTable *table;
    const Backend *backend;
    DeviceSettings device;
    int ranks;
    bool document_mask;   /* the micro-batches say where their documents start and end */
    bool evaluation_mask; /* those of some evaluation set do, whether or not training's do */
    bool forward_only;    /* for evaluation alone: no gradients, optimizer or saver */
} TrainerConfig;

/* Micro-batches on their way up, and steps' results on their way down. With two of each the host
 * stays ahead of the device, and no further. */
enum { FEED_SLOTS = 2, RESULT_SLOTS = 2 };

/* It holds pointers into itself, so it stays where it was laid out. */
typedef struct {
    const Options *options;
    int64_t micro_batches; /* in a step of the full size */
    TensorRule *rules;
    Arena arena;
    Mesh mesh;
    Layout layout;
    State state;
    Gatherer gatherer;
    Reducer reducer;
    Decoder decoder;
    Optimizer optimizer;
    Saver saver;
    Timeline timeline;
    Statistics statistics;

    int32_t *batch;              /* on the device: [LOADER_ARRAYS, tokens] */
    int32_t *staged[FEED_SLOTS]; /* the same in host memory */
    Event *uploaded[FEED_SLOTS];
    int64_t fed;
    StepTotals *score, *score_result;    /* of an evaluation: on the device, and in host memory */
    StepState *results;                  /* [RESULT_SLOTS] in host memory */
    Event *step_ended[RESULT_SLOTS + 1]; /* one more, for when the oldest began */
} Trainer;

/* Without a device it only counts. With one, a failure sticks to it. */
void trainer_lay_out(Trainer *trainer, const TrainerConfig *blueprint, int rank, Device *device);
/* Readies the device, connects the mesh, and checks both. */
Status trainer_prepare(Trainer *trainer, Control *control, int64_t step);
void trainer_free(Trainer *trainer);

/* Threads that load or save state. */
int trainer_file_threads(const DeviceSettings *device);

LoaderSettings trainer_loader_settings(const Trainer *trainer, const Phase *phase,
                                       int64_t first_step, int64_t last_step);
int64_t trainer_micro_batches(const Trainer *trainer, StepSize size);

/* Queues the forward and backward pass of micro-batch `index` of `step`. */
Status trainer_micro_batch(Trainer *trainer, Loader *loader, int64_t step, StepSize size,
                           int64_t index);
/* Queues the update and the copy of the step's result, whose slot must have been read, and ends the
 * timeline's step. */
void trainer_update(Trainer *trainer, int64_t step, StepSize size, double lr);

/* An evaluation is trainer_score_begin(), then its micro-batches, forward only, and then a wait for
 * the totals over all ranks. */
void trainer_score_begin(Trainer *trainer);
Status trainer_score_micro_batch(Trainer *trainer, Loader *loader, bool document_mask);
Status trainer_score_end(Trainer *trainer, StepTotals *totals);

/* The event of the end of `step`, and its result once that is done. */
Event *trainer_step_end(const Trainer *trainer, int64_t step);
const StepState *trainer_result(const Trainer *trainer, int64_t step);

typedef struct {
    int64_t shard, replicate, tensor;
} Traffic;

/* Bytes that this rank sends along each axis: in a step, and so far. */
Traffic trainer_planned_traffic(const Trainer *trainer);
Traffic trainer_counted_traffic(const Trainer *trainer);
