#include "models/layers/encoder/next_sentence.h"

#include "models/config/family.h"

enum { SENTENCE_CLASSES = 2 };

NextSentence next_sentence_declare(const Declaration *at) {
    const FamilyNames *names = at->config->family->names;
    NextSentence head = {0};
    if (!at->config->encoder.next_sentence)
        return head;
    head.pooler = linear_declare_whole(at, names->prefix, names->encoder.pooler, HEAD_NEXT_SENTENCE,
                                       at->config->hidden);
    head.logits = linear_declare_whole(at, "", names->encoder.next_sentence, HEAD_NEXT_SENTENCE,
                                       SENTENCE_CLASSES);
    return head;
}

static void *take(Arena *arena, int64_t bytes) {
    return arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, bytes);
}

void next_sentence_lay_out(NextSentence *head, DType dtype, int64_t examples, int64_t own,
                           Arena *arena) {
    if (!next_sentence_exists(head))
        return;
    int64_t rows = min64(examples, own), row_bytes = head->pooler.in * dtype_size(dtype);
    head->capacity = rows;
    head->x = take(arena, rows * row_bytes);
    head->pooled = take(arena, rows * row_bytes);
    head->d_pooled = take(arena, rows * row_bytes);
    head->row_logits = take(arena, rows * SENTENCE_CLASSES * dtype_size(dtype));
    head->labels = take(arena, rows * (int64_t)sizeof(int32_t));
    head->scores = take(arena, 2 * rows * (int64_t)sizeof(float));
    head->d_own = take(arena, own * row_bytes);
}

static TokenPick rounded_pick(const NextSentence *head, const Pass *own, TokenPick pick) {
    pick.count = min64(head->capacity, own->tokens);
    return pick;
}

/* Makes the logits, and gives their loss operation. */
static CrossEntropy make_logits(const NextSentence *head, const Params *params, const Pass *own,
                                const void *normed, const SentenceTargets *targets) {
    TokenPick pick = rounded_pick(head, own, targets->pick);
    token_pick_gather(&pick, own, normed, head->x);
    token_pick_gather_values(&pick, own, targets->labels, head->labels);
    linear_forward(&head->pooler, params, own, pick.count, head->x, head->pooled);
    pass_scale(own, (Scale){.tokens = pick.count,
                            .width = own->hidden,
                            .soft_cap = 1,
                            .in = head->pooled,
                            .out = head->pooled});
    linear_forward(&head->logits, params, own, pick.count, head->pooled, head->row_logits);
    return (CrossEntropy){.dtype = own->dtype,
                          .tokens = pick.count,
                          .classes = SENTENCE_CLASSES,
                          .stride = SENTENCE_CLASSES,
                          .scale = targets->scale,
                          .ratio = targets->ratio,
                          .loss_scale = own->batch.loss_scale,
                          .logits = head->row_logits,
                          .targets = head->labels,
                          .losses = head->scores,
                          .hits = head->scores + head->capacity};
}

SentenceScores next_sentence_forward(const NextSentence *head, const Params *params,
                                     const Pass *pass, const void *normed,
                                     const SentenceTargets *targets) {
    Pass own = pass_own_tokens(pass);
    CrossEntropy loss = make_logits(head, params, &own, normed, targets);
    pass->device->backend->score_targets(pass->device, &loss);
    return (SentenceScores){loss.tokens, loss.targets, loss.losses};
}

const void *next_sentence_forward_backward(const NextSentence *head, const Params *params,
                                           const Pass *pass, const void *normed,
                                           const SentenceTargets *targets, SentenceScores *scores) {
    const Backend *backend = pass->device->backend;
    Pass own = pass_own_tokens(pass);
    TokenPick pick = rounded_pick(head, &own, targets->pick);
    CrossEntropy loss = make_logits(head, params, &own, normed, targets);
    backend->cross_entropy(pass->device, &loss);
    *scores = (SentenceScores){loss.tokens, loss.targets, loss.losses};
    linear_backward(&head->logits, params, &own, pick.count, head->pooled, head->row_logits,
                    head->d_pooled);
    backend->tanh_backward(pass->device, &(TanhBackward){pass->dtype, pick.count * pass->hidden,
                                                         head->pooled, head->d_pooled});
    linear_backward(&head->pooler, params, &own, pick.count, head->x, head->d_pooled, head->x);
    token_pick_scatter(&pick, &own, head->x, head->d_own);
    return head->d_own;
}
