/* The language-model head: the final norm, the matmul with the vocabulary, and each target's
 * log-probability. It takes a chunk of tokens at a time, so that the logits never exist whole.
 *
 * After the norm it takes only the tokens that have a target. Their count is rounded up so that a
 * chunk has one of a few sizes, for which matmuls are tuned and graphs are made once. With no
 * target it runs the smallest chunk, and so still writes its gradients and joins its collectives.
 * Where the count rounds up to all the tokens, nothing is moved.
 *
 * An encoder's has a transform before the matmul and a bias after it, on those tokens alone, and
 * may have the next-sentence head beside it.
 */
#pragma once

#include "models/layers/encoder/next_sentence.h"
#include "models/layers/encoder/transform.h"
#include "models/units/embedding.h"

typedef struct {
    Norm norm;
    Linear logits; /* a tied head's weight is the embedding's: one storage, gradient and state */
    bool tied;
    bool after_cut;         /* as a block has it */
    float factor, soft_cap; /* of the logits: 1 and 0 for none */
    Box words;              /* this tensor rank's */
    Transform transform;
    int bias; /* of the logits, in its own unit even if it is tied; or NO_TENSOR */
    NextSentence next_sentence;

    int64_t chunk;
    float *scale;                /* the norm's */
    void *normed;                /* [tokens, hidden] */
    void *chunk_logits;          /* [chunk, this rank's vocabulary, padded] */
    LogitStatistics *statistics; /* [tensor ranks, chunk] */
    float *scores;               /* [2, tokens] */
    /* The same and the targets, by the rows of the picked tokens. */
    float *picked_scores, *picked_weights;
    int32_t *picked_ids;
    Event *fence;              /* around the work on those */
    DistillStatistics *taught; /* like `statistics`, of a teacher's head */
} Head;

/* The embedding's unit is used only by a head that is tied. */
typedef struct {
    Params own, embedding;
} HeadParams;

/* A frozen model's head, at the same tokens as a student's. It has the student's vocabulary and
 * chunk, and buffers of its own. The two take each chunk together. */
typedef struct {
    const Head *head;
    const HeadParams *params;
    const Pass *pass;
    Hidden hidden;
    float weight, temperature; /* as Distill has them */
} Teacher;

/* For a loss whose weights depend on the scores. From every token's −log p, it queues the work that
 * gives their weights, [tokens] on the device.
 *
 * A head that trains has to know them before it goes backward, so it makes every chunk's logits
 * twice, but for the one that it still has. A frozen head goes both ways with weights of 1, and
 * then multiplies each token's gradient. */
typedef struct {
    const float *(*weigh)(const void *context, const float *nll);
    const void *context;
} Weigher;

typedef struct {
    const int32_t *ids; /* [tokens]: an id or TARGET_MASKED */
    /* Training minimises scale · Σ weight · (−log p + z_loss · log² Σ exp(logit)). */
    float scale, z_loss;
    const float *weights;      /* [tokens], or NULL for 1 */
    TokenPick pick;            /* has every token that is not masked, alike on all tensor ranks */
    SentenceTargets sentences; /* for a next-sentence head */
    Weigher weigher;           /* if it is not zeroed, in place of `weights` */
    /* For head_forward_backward(), or NULL. Distill's objective then takes the place of −log p. */
    const Teacher *teacher;
} Targets;

/* On the device, [tokens] each, until the head runs again. */
typedef struct {
    const float *nll;  /* −log p of each target, or 0 if masked; every tensor rank has them all */
    const float *hits; /* 1 where the target is the likeliest token and among this rank's words */
    SentenceScores sentences; /* with no rows, unless there is a next-sentence head */
} TokenScores;

Head head_declare(const Declaration *at, const Embedding *embedding);
/* Whether any of its tensors does. `params` need have no buffers. */
bool head_trains(const Head *head, const Params *params);
/* The least logits that are worth having where the matrix trains, since each chunk reads and writes
 * its whole gradient. They take no more than a byte for each of its elements. */
int64_t head_training_logit_bytes(const Head *head, DType dtype);
/* The logits of a chunk take about `logit_bytes`; with 0, only head_last_logits() may be used. */
void head_lay_out(Head *head, DType dtype, int64_t tokens, int tensor_ranks, int64_t logit_bytes,
                  Arena *arena);
/* After that, for one that is to teach. */
void head_lay_out_teacher(Head *head, int tensor_ranks, Arena *arena);

TokenScores head_forward(const Head *head, const HeadParams *params, const Pass *pass,
                         Hidden hidden, const Targets *targets);
/* Both ways at once, without the hits. Gives the gradient of `hidden`, [tokens, hidden]. */
void *head_forward_backward(const Head *head, const HeadParams *params, const Pass *pass,
                            Hidden hidden, const Targets *targets, TokenScores *scores);
/* [tokens] on the device, once a student's head has run with it: as Distill gives them. */
static inline const float *head_divergences(const Teacher *teacher) {
    return teacher->head->scores;
}
/* The last token's logits. */
const void *head_last_logits(const Head *head, const HeadParams *params, const Pass *pass,
                             Hidden hidden);
