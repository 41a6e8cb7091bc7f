/* Which rows a step takes: a pure function of the phase and the step, so it needs no index, is the
 * same on any layout, and costs nothing to resume.
 *
 * The sources take turns in proportion to their weights, evenly and without chance. Each has a
 * counter that runs through its rows, epoch after epoch, and a keyed permutation, new for each
 * epoch, shuffles them. Rows that are costly to read apart are shuffled twice: their blocks, and
 * then the rows within each window of SHUFFLED_BLOCKS blocks.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_SOURCES = 1024, RAMP_STAGES = 8, SHUFFLED_BLOCKS = 32 };

/* What a stretch of a run is measured in. */
typedef enum { IN_STEPS, IN_SAMPLES, IN_TOKENS, RUN_UNITS } RunUnit;

/* "steps", "samples" or "tokens", as flags and files have them. */
const char *run_unit_name(RunUnit unit);

/* A size that grows to its full value in RAMP_STAGES equal stages, over the run's first `length`
 * units. A step's stage goes by what was taken before it. Zeros are no ramp. */
typedef struct {
    int64_t from, length;
    RunUnit unit;
} Ramp;

typedef struct {
    int64_t samples, seq_len; /* a sample is cut to this length */
} StepSize;

typedef struct {
    char *path;
    uint64_t fingerprint;
    int64_t tokens, rows;
    int64_t block;                  /* the rows that are read together, or 0 */
    double weight;                  /* 0 for one that is only remembered */
    int64_t counter;                /* rows drawn from it before the phase */
    int64_t parts, parts_from_here; /* the weight as a whole number, and with those after it */
} PhaseSource;

/* A span of steps with the same data settings. */
typedef struct {
    int64_t first_step;
    int64_t seq_len, global_batch, seed;
    Ramp batch_ramp, length_ramp;
    bool shuffle;
    bool unpacked;           /* as a RowSettings', and true of examples */
    bool legacy;             /* as a Reading's */
    int64_t samples, tokens; /* trained on before first_step */
    PhaseSource *sources;
    int source_count;
} Phase;

typedef struct {
    int source;
    int64_t row, epoch;
} Sample;

/* Sets the sources' parts from their weights, of which one at least is positive. */
void phase_weigh(Phase *phase);
void phase_free(Phase *phase);

/* The length in a stage of a ramp. After the first, it is a multiple of 8, which kernels prefer. */
int64_t ramp_length(Ramp ramp, int64_t full, int64_t stage);
StepSize phase_step_size(const Phase *phase, int64_t step);

/* A source's counter, and the samples and tokens trained on, when `step` begins. */
int64_t phase_counter(const Phase *phase, int source, int64_t step);
int64_t phase_samples(const Phase *phase, int64_t step);
int64_t phase_tokens(const Phase *phase, int64_t step);
/* Either of those, or the steps. */
int64_t phase_taken(const Phase *phase, int64_t step, RunUnit unit);
/* The passes over the data by then: the counters of the sources in use, over all their rows. */
double phase_epoch(const Phase *phase, int64_t step);
/* What row `row` of the step's global batch holds. */
Sample phase_sample(const Phase *phase, int64_t step, int64_t row);

/* A bijection on [0, count), chosen by `key`. */
int64_t permute(uint64_t key, int64_t count, int64_t index);
