/* Keys and values that the first matmul of attention does not give: values that begin as copies of
 * the keys, and both where a layer borrows an earlier one's. Either way attention sees whole packed
 * rows, of all queries, all keys and all values. */
#pragma once

#include "models/layers/mixers/qk_norm.h"

/* Of a packed row, those that the matmul leaves out. */
int64_t kv_missing_columns(const AttentionSpec *spec);
/* Raises the sizes of the buffers that these use. */
void kv_need_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens,
                   int64_t bytes[SAVED_COUNT]);
/* Of the loan that this layer makes. */
int64_t kv_loan_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens);

/* Where the matmul's result lies, or its gradient: in the rows themselves, if it fills them. */
void *kv_projected(const AttentionSpec *spec, QkRows rows, const BlockBuffers *saved);
/* Just after the matmul: from there to the rows, and then the values' norm. Backward, the reverse.
 */
void kv_complete(const AttentionSpec *spec, float epsilon, const Pass *pass, QkRows rows,
                 const BlockBuffers *saved);
/* Just before attention: lends or borrows. Backward, the lender gets the borrowers' gradients. */
void kv_share(const AttentionSpec *spec, const Pass *pass, QkRows rows);
