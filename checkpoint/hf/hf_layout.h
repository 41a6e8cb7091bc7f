/* Where a logical tensor lies in Hugging Face's files.
 *
 * A tensor of a file is one matrix, or one for each expert of a stack; a vector is one column. A
 * stack may instead be kept apart, in slices: a tensor for each expert's gate, up or down. */
#pragma once

#include "checkpoint/safetensors/safetensors.h"
#include "shard/parallel/tensor_table.h"

/* The head's name inside transformers 5, whatever a family's files call it. */
#define HEAD_MODULE "lm_head"

/* That, or an encoder's, which lies within a larger head and keeps its name. */
static inline const char *hf_head_module(const TensorTable *table) {
    return table->head_bias == NO_TENSOR ? HEAD_MODULE : table->head_module;
}

/* In place of a slice's number: the tensor with all its parts or experts. */
enum { HF_WHOLE = -1 };

/* The name of the whole in transformers' memory. */
static inline Path hf_name(const Tensor *tensor) {
    return path_format("%.*s", (int)strcspn(tensor->name, "["), tensor->name);
}

/* How many slices a file may have in its place; 0 for most tensors. */
int hf_slices(const Tensor *tensor);
/* Whether the published files, and so an export, have those. */
bool hf_is_published_apart(const Tensor *tensor);
/* As hf_name(), for a slice or HF_WHOLE. */
Path hf_slice_name(const Tensor *tensor, int slice);

/* A wrapper's name for the text model, and where it puts that. */
#define TEXT_MODULE "language_model."
typedef enum {
    HF_ALONE,       /* model.norm, lm_head */
    HF_WRAPPED,     /* model.language_model.norm, lm_head */
    HF_WRAPPED_OLD, /* language_model.model.norm, language_model.lm_head */
} HfWrapping;

/* A name of the text model's within a wrapper, and the other way round. */
Path hf_name_wrapped(const TensorTable *table, const char *name, HfWrapping wrapping);
Path hf_name_unwrapped(const TensorTable *table, const char *name);
/* A name in memory as the published files spell it. */
Path hf_name_in_files(const TensorTable *table, const char *name);
/* Undoes that, any wrapping, and TensorFlow's names for a LayerNorm's tensors. */
Path hf_name_in_memory(const TensorTable *table, const char *name);

/* The rows of one matrix, with all its parts, before any transposing. */
int64_t hf_rows(const Tensor *tensor, int slice);
FileShape hf_shape(const Tensor *tensor, int slice);

/* `count` rows of a tensor, which are rows of one matrix of the whole, `step` apart. */
typedef struct {
    int64_t matrix, row, step, count;
} HfRun;

/* The longest from one of the tensor's rows on. It never leaves a slice, which is the tensor's
 * `in_hf.run` rows. */
HfRun hf_run(const Tensor *tensor, int64_t row);
