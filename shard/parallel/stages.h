/* A model's units, cut into the stages of a pipeline.
 *
 * Stages are runs of units, in order. Of `ranks` ranks along the pipeline axis, stage s is on the
 * one at s modulo their number, where it is chunk s / ranks. Without a pipeline there is one stage.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_STAGES = 256 };

typedef struct {
    int ranks, chunks;
    int16_t first_unit[MAX_STAGES + 1]; /* of each stage, and then the count of units */
} Stages;

/* Its units are `first` to `end` - 1, of which there is one at least. */
typedef struct {
    int first, end;
} Stage;

static inline Stages stages_whole(int units) {
    return (Stages){.ranks = 1, .chunks = 1, .first_unit = {0, (int16_t)units}};
}

static inline int stages_count(const Stages *stages) {
    return stages->ranks * stages->chunks;
}

static inline Stage stages_at(const Stages *stages, int stage) {
    return (Stage){stages->first_unit[stage], stages->first_unit[stage + 1]};
}

static inline int stages_index(const Stages *stages, int rank, int chunk) {
    return chunk * stages->ranks + rank;
}

/* The stage that a unit is in. */
static inline int stages_find(const Stages *stages, int unit) {
    int stage = 0;
    while (stages->first_unit[stage + 1] <= unit)
        stage++;
    return stage;
}

static inline bool stages_holds(const Stages *stages, int rank, int unit) {
    return stages_find(stages, unit) % stages->ranks == rank;
}
