/* A run's settings, as far as they follow from the flags and the model: what is refused, and what
 * `auto` stands for. `train` and `plan` share this, so that they refuse the same. */
#pragma once

#include "engine/run/progress.h"
#include "shard/parallel/tensor_table.h"

enum { DEFAULT_GLOBAL_BATCH = 32, USEFUL_STEPS = 20 };
enum { UNKNOWN_ROWS = -1 };

/* What can be refused before anything is opened. */
Status settings_check(const Options *given);

/* --seq-len auto. */
int64_t default_seq_len(const ModelConfig *config);
/* The passes over the data that make the run's length; 0 if the length is given in another way. */
double settings_epochs(const Options *given, const Options *options);

typedef struct {
    const Options *given;
    const ModelConfig *config;
    const TensorTable *table;
    const Progress *progress;
    int64_t rows; /* of the training data; with UNKNOWN_ROWS, the steps may stay AUTO */
} SettingsBasis;

/* Decides the length and the schedule of `options`, whose batch and sequence length are decided. */
Status settings_resolve(const SettingsBasis *basis, Options *options);

/* Warns if the batch leaves ranks without a sample. */
void settings_warn_of_idle_ranks(const Options *options, int ranks);
