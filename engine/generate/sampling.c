#include "engine/generate/sampling.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

typedef struct {
    double weight;
    int32_t id;
} Candidate;

static int likelier_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1) : a->id - b->id;
}

/* Moves the nucleus to the front, and gives its size and its weight in `total`. */
static int32_t keep_nucleus(Candidate *candidates, int32_t count, double top_p, double *total) {
    /* All the tokens below this weigh less than 1 − top_p together, so they need no sorting. */
    double least = (1 - top_p) * *total / count / 2, wanted = top_p * *total;
    int32_t heavy = 0, kept = 0;
    for (int32_t i = 0; i < count; i++)
        if (candidates[i].weight >= least)
            candidates[heavy++] = candidates[i];
    qsort(candidates, (size_t)heavy, sizeof *candidates, likelier_first);
    for (*total = 0; kept < heavy && (kept == 0 || *total < wanted); kept++)
        *total += candidates[kept].weight;
    return kept;
}

Status sampling_choose(Sampling sampling, const float *logits, int32_t classes, double uniform,
                       int32_t *token) {
    int32_t best = 0;
    for (int32_t id = 0; id < classes; id++) {
        if (!isfinite(logits[id]))
            return fail(ERROR_INPUT, "the model's output is not finite");
        best = logits[id] > logits[best] ? id : best;
    }
    *token = best;
    if (sampling.temperature == 0)
        return OK;

    Candidate *candidates = NEW(Candidate, classes);
    double total = 0;
    for (int32_t id = 0; id < classes; id++) {
        candidates[id] = (Candidate){exp((logits[id] - logits[best]) / sampling.temperature), id};
        total += candidates[id].weight;
    }
    int32_t count =
        sampling.top_p < 1 ? keep_nucleus(candidates, classes, sampling.top_p, &total) : classes;
    double left = uniform * total;
    for (int32_t i = 0; i < count && left >= 0; i++)
        if ((left -= candidates[i].weight) < 0)
            *token = candidates[i].id;
    free(candidates);
    return OK;
}
