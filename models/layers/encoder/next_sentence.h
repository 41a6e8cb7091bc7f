/* BERT's next-sentence head: two logits from tanh(pooler(an example's first token)).
 *
 * No rank splits it, and each tensor rank takes the first tokens that are among its own. It always
 * runs as many rows as a micro-batch can have examples, so its shapes do not change with the data,
 * and it writes its gradients even where there is no label. */
#pragma once

#include "models/layers/linear.h"
#include "models/layers/token_pick.h"

typedef struct {
    Linear pooler, logits; /* without parts, there is no such head */

    int64_t capacity;            /* in rows */
    void *x, *pooled, *d_pooled; /* [capacity, hidden] */
    void *row_logits;            /* [capacity, 2] */
    int32_t *labels;             /* [capacity] */
    float *scores;               /* [2, capacity]: losses, and hits that nothing reads */
    void *d_own;                 /* [own, hidden] */
} NextSentence;

/* Of this tensor rank's own tokens. */
typedef struct {
    const int32_t *labels; /* [own]: 1 for a random second sentence, 0, or TARGET_MASKED */
    TokenPick pick;        /* has every token that is not masked */
    float scale;           /* training minimises this times the ratio times Σ −log p */
    const double *ratio;   /* as CrossEntropy has it */
} SentenceTargets;

/* On the device, [rows] each, until the head runs again. */
typedef struct {
    int64_t rows;
    const int32_t *labels;
    const float *nll;
} SentenceScores;

static inline bool next_sentence_exists(const NextSentence *head) {
    return head->pooler.part_count > 0;
}

NextSentence next_sentence_declare(const Declaration *at);
void next_sentence_lay_out(NextSentence *head, DType dtype, int64_t examples, int64_t own,
                           Arena *arena);

/* From the last norm's result, [own, hidden]. */
SentenceScores next_sentence_forward(const NextSentence *head, const Params *params,
                                     const Pass *pass, const void *normed,
                                     const SentenceTargets *targets);
/* Both ways at once. Gives the gradient of `normed`. */
const void *next_sentence_forward_backward(const NextSentence *head, const Params *params,
                                           const Pass *pass, const void *normed,
                                           const SentenceTargets *targets, SentenceScores *scores);
