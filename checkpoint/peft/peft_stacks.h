/* LoRA on a stack of experts, as PEFT's files hold it.
 *
 * The table has A as [experts · rank, in] and B as [experts · out, rank]. Under transformers 5,
 * PEFT has the same A, and B as [out, rank · experts], with the outputs in the model's order. Under
 * transformers 4 each expert's gate, up and down was a module with a pair of its own. Those are
 * read as PEFT reads them: gate and up become one pair of twice the rank, whose B is
 * block-diagonal. */
#pragma once

#include "checkpoint/hf/import.h"

/* Of the stack's pair for a slice of it (see hf_layout.h): the module that had it. */
Path peft_slice_module(const Tensor *stack, int slice);

/* An adapter's tensor of a stack, in the shape that the file has: whole, or `apart` in slices. */
Tensor peft_stack_in_file(const TensorTable *table, const Tensor *tensor, bool apart);

/* A region of the table's B. The import's table has it as peft_stack_in_file() gives it. */
Status peft_stack_read_b(const Import *import, const TensorTable *table, int index,
                         const Region *region, float *values);
/* A region of the file's B, from all of the table's. */
void peft_stack_write_b(const TensorTable *table, int index, const float *whole,
                        const Region *region, float *values);
