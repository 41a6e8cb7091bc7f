/* RMSNorm and LayerNorm of the residual stream. Each tensor rank normalises its own tokens, and
 * then all ranks gather the result. */
#pragma once

#include "models/layers/linear_fp8.h"
#include "models/layers/residual.h"
#include "models/layers/token_pick.h"

typedef struct {
    int weight; /* with NO_TENSOR there is no norm, and the stream passes as it is */
    int bias;   /* LayerNorm has one, and RMSNorm NO_TENSOR */
    float epsilon;
    bool own_only; /* the next layer takes only this rank's tokens, so nothing is gathered */
    float *amax;   /* NULL, unless it comes from norm_feeding() */
} Norm;

/* What a norm's backward pass needs. */
typedef struct {
    void *input;  /* [own, hidden] */
    float *scale; /* [own]: 1 / RMS; for LayerNorm, then the means */
    void *normed; /* [tokens, hidden] */
} NormBuffers;

/* A norm of the model's kind over the hidden size, outside the blocks. */
Norm norm_declare(const Declaration *at, const char *prefix, const char *module, EncoderHead head);
int64_t norm_scale_bytes(const Norm *norm, int64_t own_tokens);

/* The norm for one pass whose result, as it is, is that operand of a linear layer. It gives an FP8
 * layer the amax, unless other tensor ranks have some of the tokens. */
Norm norm_feeding(const Norm *norm, const Pass *pass, const Linear *linear, Fp8Operand operand);

/* Adds `hidden` up into kept.input, where it may be already, and normalises it. */
void norm_forward(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                  NormBuffers kept);
/* The same, but it leaves the gather to gathered_linear_forward(). */
void own_norm_forward(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                      NormBuffers kept);
/* The first of those from kept.input, for a backward pass: other ranks' tokens arrive by the next
 * normed_linear_backward(). */
void norm_recompute(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept);

/* The norm alone, on [own, hidden] buffers, with nothing exchanged and no `normed`: from kept.input
 * to `out`; and d_in = or += the gradient through it. */
void norm_rows_forward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                       void *out);
void norm_rows_backward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                        const void *d_out, void *d_in, bool adds);

/* A norm that ends a branch, in place on this rank's rows of it. It uses no `normed`. */
void post_norm_forward(const Norm *norm, const Params *params, const Pass *pass, void *own,
                       NormBuffers kept);
/* From this rank's rows of its result's gradient, gives the gradient of the norm's input for all
 * tokens, in the scratch's `exchange`. */
const void *post_norm_backward(const Norm *norm, const Params *params, const Pass *pass,
                               const void *d_own, NormBuffers kept);

/* A norm, and the linear layer that takes its tokens from `first` to the last. The gradient of any
 * before those is already in the scratch's `exchange`. */
typedef struct {
    const Norm *norm;
    const Linear *linear;
    const Params *norm_params, *linear_params;
    NormBuffers kept;
    /* With a pick, which needs `starts`, kept.normed and `first` go by its rows, and the gradient
     * of those before `first` is in d_hidden instead. */
    TokenPick pick;
    int64_t first;
    const void *d_besides; /* [own, hidden]: a further gradient of the norm's result, or NULL */
    bool starts;           /* d_hidden is overwritten rather than added to */
    bool gathers;          /* d_hidden is then made whole on every tensor rank */
    /* With a rate, the pass's `output` gets this rank's rows of d_hidden after this dropout. */
    RowDropout dropout;
} NormedLinear;

/* Both backward passes, from the linear layer's d_y into this rank's rows of d_hidden. */
void normed_linear_backward(const NormedLinear *layers, const Pass *pass, const void *d_y,
                            void *d_hidden);
/* For a norm that is own_only, whose result's gradient is this rank's rows of the scratch's
 * `exchange`: adds to d_hidden, and makes that whole on every tensor rank. */
void own_norm_backward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                       void *d_hidden);
