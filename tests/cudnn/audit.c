#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own */

#include "base/memory.h"
#include "tests/cudnn/audit.h"
#include "tests/cudnn/ragged_double.h"
#include "tests/cudnn/recorder.h"

void require(Status status) {
    if (status != OK)
        print_error("%s\n", error_message());
    assert_int_equal(status, OK);
}

/* Device addresses, a terabyte apart and never read. */
static void *address(int buffer) {
    return (void *)((uintptr_t)(buffer + 1) << 40); // NOLINT(performance-no-int-to-ptr)
}

void *audit_workspace(void) {
    return address(5);
}

Attention audit_operation(const AttentionShape *shape) {
    Attention op = {.shape = *shape,
                    .out = address(1),
                    .log_sum_exp = address(2),
                    .d_out = address(3),
                    .documents = {address(6), address(7)}};
    attention_point_into(&op, address(0), address(4));
    if (shape->q_stride != shape->kv_stride || shape->q_stride != attention_qkv_width(shape)) {
        op.k = address(8), op.v = address(9);
        op.d_k = address(10), op.d_v = address(11);
    }
    return op;
}

typedef struct {
    Attention op;
    AttentionPass pass;
    char *workspace;
    int64_t workspace_bytes;
    const AttentionSplit *split;
    int64_t seed_bytes, scratch_bytes, executions;
    int *visits; /* [TENSOR_COUNT, batch, heads] */
    double kept;
} Audit;

/* Where the contract puts a tensor: the address of its first head, and steps in bytes. */
typedef struct {
    const char *first;
    int64_t heads, size, element_bytes, sequence_step, head_step, position_step;
} Place;

static Place place_of(const Attention *op, AttentionTensor tensor) {
    const AttentionShape *shape = &op->shape;
    const int64_t length = shape->seq_len;
    const bool of_keys =
        tensor == TENSOR_Q || tensor == TENSOR_K || tensor == TENSOR_D_Q || tensor == TENSOR_D_K;
    const int64_t size = of_keys ? shape->head_size : shape->value_size;
    if (tensor == TENSOR_LOG_SUM_EXP)
        return (Place){(char *)op->log_sum_exp,   shape->heads, 1, 4,
                       4 * shape->heads * length, 4 * length,   4};
    const struct {
        const void *first;
        int64_t heads, stride;
    } tensors[TENSOR_COUNT] = {[TENSOR_Q] = {op->q, shape->heads, shape->q_stride},
                               [TENSOR_K] = {op->k, shape->kv_heads, shape->kv_stride},
                               [TENSOR_V] = {op->v, shape->kv_heads, shape->kv_stride},
                               [TENSOR_OUT] = {op->out, shape->heads, shape->heads * size},
                               [TENSOR_D_OUT] = {op->d_out, shape->heads, shape->heads * size},
                               [TENSOR_D_Q] = {op->d_q, shape->heads, shape->q_stride},
                               [TENSOR_D_K] = {op->d_k, shape->kv_heads, shape->kv_stride},
                               [TENSOR_D_V] = {op->d_v, shape->kv_heads, shape->kv_stride}};
    const int64_t row = 2 * tensors[tensor].stride;
    return (Place){
        tensors[tensor].first, tensors[tensor].heads, size, 2, length * row, 2 * size, row};
}

static int64_t extent_of(const BoundTensor *bound) {
    int64_t last = 0;
    for (int i = 0; i < 4; i++)
        last += (bound->sizes[i] - 1) * bound->strides[i];
    return last + 1;
}

/* Counts a visit to each head that the tensor covers. Returns the first, numbered as a query head
 * of the whole batch. */
static int64_t audit_operand(Audit *audit, AttentionTensor tensor, const BoundTensor *bound) {
    const AttentionShape *shape = &audit->op.shape;
    const Place place = place_of(&audit->op, tensor);
    /* The frontend hands keys and values on transposed. */
    const bool transposed = bound->sizes[2] != shape->seq_len ||
                            bound->strides[2] * place.element_bytes != place.position_step;
    assert_true(!transposed || tensor == TENSOR_K || tensor == TENSOR_V);
    assert_int_equal(bound->element_bytes, place.element_bytes);
    assert_int_equal(bound->sizes[2 + transposed], shape->seq_len);
    assert_int_equal(bound->strides[2 + transposed] * place.element_bytes, place.position_step);
    assert_int_equal(bound->sizes[3 - transposed], place.size);
    assert_int_equal(bound->strides[3 - transposed], 1);
    assert_true(extent_of(bound) <= INT32_MAX);

    int64_t first = -1;
    for (int64_t i = 0; i < bound->sizes[0] * bound->sizes[1]; i++) {
        int64_t step =
            i / bound->sizes[1] * bound->strides[0] + i % bound->sizes[1] * bound->strides[1];
        int64_t offset = bound->address + step * place.element_bytes - place.first;
        int64_t sequence = offset / place.sequence_step;
        int64_t head = offset % place.sequence_step / place.head_step;
        assert_true(offset >= 0 && sequence < shape->batch && head < place.heads);
        assert_int_equal(offset, sequence * place.sequence_step + head * place.head_step);
        audit->visits[(tensor * shape->batch + sequence) * shape->heads + head]++;
        if (i == 0)
            first = sequence * shape->heads + head * (shape->heads / place.heads);
    }
    return first;
}

/* One for each key of the piece's sequences, shared by all its heads and queries. */
static void audit_ends(const Audit *audit, const BoundTensor *bound, int64_t first_sequence) {
    const int64_t length = audit->op.shape.seq_len;
    const int64_t sizes[] = {audit->split->piece.batch * max64(audit->split->slots, 1), 1, 1,
                             length};
    const int32_t *ends = audit->op.documents.ends + first_sequence * length;
    if (audit->split->slots > 0) {
        assert_ptr_equal(segmented_piece.documents.ends, ends);
        assert_ptr_equal(segmented_piece.documents.starts,
                         audit->op.documents.starts + first_sequence * length);
        ends = segmented_piece.scratch.staged[TENSOR_ENDS];
    }
    assert_ptr_equal(bound->address, ends);
    assert_int_equal(bound->element_bytes, sizeof(int32_t));
    assert_memory_equal(bound->sizes, sizes, sizeof sizes);
    assert_int_equal(bound->strides[0], length);
    assert_int_equal(bound->strides[3], 1);
}

/* The part that is cuDNN's and the frontend's own. */
static void assert_in_workspace(const Audit *audit, const char *begin, int64_t bytes) {
    assert_true(audit->workspace + audit->seed_bytes + audit->scratch_bytes <= begin);
    assert_true(begin + bytes <= audit->workspace + audit->workspace_bytes);
}

static void assert_in_scratch(const Audit *audit, const BoundTensor *bound) {
    const char *scratch = audit->workspace + audit->seed_bytes;
    assert_true(scratch <= bound->address);
    assert_true(bound->address + extent_of(bound) * bound->element_bytes <=
                scratch + audit->scratch_bytes);
}

enum { SEED_UID = TENSOR_COUNT + 1, OFFSET_UID, QUERY_LENGTHS_UID, KEY_LENGTHS_UID, OFFSETS_UID };

/* A ragged tensor's slots share the piece's tokens, so it covers what that many dense rows do. */
static BoundTensor as_dense(const Audit *audit, BoundTensor bound) {
    if (bound.offsets_uid) {
        assert_int_equal(bound.sizes[0], segmented_piece.scratch.slots);
        const AttentionShape *piece = &audit->split->piece;
        const int positions = bound.strides[3] == 1 ? 2 : 3;
        assert_int_equal(bound.sizes[positions], split_sequence_length(piece));
        bound.strides[0] = bound.strides[0] / bound.sizes[positions] * piece->seq_len;
        bound.sizes[0] = piece->batch, bound.sizes[positions] = piece->seq_len;
    }
    return bound;
}

/* Lengths or offsets: cuDNN must read those that the kernel writes. */
static void audit_table(const Audit *audit, const BoundTensor *bound) {
    const RaggedScratch *scratch = &segmented_piece.scratch;
    const bool are_offsets = bound->uid >= OFFSETS_UID;
    assert_ptr_equal(bound->address, are_offsets
                                         ? (void *)scratch->offsets[bound->uid - OFFSETS_UID]
                                         : (void *)scratch->lengths);
    assert_int_equal(bound->element_bytes, are_offsets ? sizeof(int64_t) : sizeof(int32_t));
    assert_int_equal(extent_of(bound), scratch->slots + are_offsets);
    assert_in_scratch(audit, bound);
}

/* A log-sum-exp with a whole slot for each document. */
static void audit_padded(const Audit *audit, const BoundTensor *bound) {
    const RaggedScratch *scratch = &segmented_piece.scratch;
    const AttentionShape *piece = &audit->split->piece;
    const int64_t length = split_sequence_length(piece);
    const int64_t sizes[] = {scratch->slots, piece->heads, length, 1};
    const int64_t strides[] = {piece->heads * length, length, 1, 1};
    assert_int_equal(bound->offsets_uid, 0);
    assert_ptr_equal(bound->address, scratch->staged[TENSOR_LOG_SUM_EXP]);
    assert_memory_equal(bound->sizes, sizes, sizeof sizes);
    assert_memory_equal(bound->strides, strides, sizeof strides);
    assert_in_scratch(audit, bound);
}

/* It has its own offsets, which count its own tokens. A staged one is dense, and by token. */
static void audit_ragged(const Audit *audit, AttentionTensor tensor, const BoundTensor *bound) {
    const RaggedScratch *scratch = &segmented_piece.scratch;
    if (!split_offsets(audit->split, tensor)) {
        audit_padded(audit, bound);
        return;
    }
    assert_int_equal(bound->offsets_uid, OFFSETS_UID + tensor);
    assert_int_equal(bound->strides[0], scratch->strides[tensor] * audit->op.shape.seq_len);
    if (!split_stages(audit->split, tensor))
        return;
    assert_ptr_equal(bound->address, scratch->staged[tensor]);
    assert_int_equal(bound->sizes[3], place_of(&audit->op, tensor).size);
    assert_int_equal(bound->strides[1], bound->sizes[3]);
    assert_int_equal(bound->strides[2], bound->sizes[1] * bound->sizes[3]);
    assert_int_equal(bound->strides[2], scratch->strides[tensor]);
    assert_in_scratch(audit, bound);
}

/* The frontend passes a bound as an integer or, to some engines, as a float. */
static bool holds(const BoundTensor *scalar, int64_t value) {
    return *(const int32_t *)scalar->address == value ||
           *(const float *)scalar->address == (float)value;
}

static void audit_execution(const Execution *execution, void *context) {
    Audit *audit = context;
    const float scale = (float)audit->op.shape.scale;
    int64_t first_head = -1;
    bool scaled = false, capped = false, windowed = false, rescaled = false;
    int random_words = 0, tables = 0;
    const bool ragged = audit->split->slots > 0;
    const BoundTensor *ends = NULL;
    audit->executions++;
    for (const BoundTensor *bound = execution->tensors;
         bound < execution->tensors + execution->count; bound++) {
        if (bound->by_value) {
            scaled |= *(const float *)bound->address == scale;
            capped |= *(const float *)bound->address == audit->op.shape.soft_cap;
            rescaled |= fabs(*(const float *)bound->address * execution->kept - 1) < 1e-6;
            windowed |= holds(bound, audit->op.shape.window);
            continue;
        }
        assert_int_equal((uintptr_t)bound->address % (uintptr_t)bound->alignment, 0);
        if (audit->op.shape.dropout > 0 && (bound->uid == SEED_UID || bound->uid == OFFSET_UID)) {
            int64_t offset = bound->address - audit->workspace;
            assert_int_equal(offset,
                             bound->uid == SEED_UID ? audit->executions * SEED_STRIDE * 8 : 0);
            assert_true(offset + 8 <= audit->seed_bytes);
            random_words++;
            continue;
        }
        const int64_t placed = bound->uid - OFFSETS_UID;
        if (ragged &&
            (bound->uid == QUERY_LENGTHS_UID || bound->uid == KEY_LENGTHS_UID ||
             (0 <= placed && placed < TENSOR_COUNT && segmented_piece.scratch.offsets[placed]))) {
            audit_table(audit, bound);
            tables++;
            continue;
        }
        const BoundTensor dense = as_dense(audit, *bound);
        const bool is_ours = bound->uid <= TENSOR_COUNT &&
                             pass_takes(&audit->op.shape, audit->pass, (int)bound->uid - 1);
        if (is_ours && bound->uid - 1 == TENSOR_ENDS) {
            ends = bound;
            continue;
        }
        if (!is_ours) {
            assert_in_workspace(audit, bound->address, extent_of(&dense) * bound->element_bytes);
            continue;
        }
        const AttentionTensor tensor = (AttentionTensor)(bound->uid - 1);
        if (ragged)
            audit_ragged(audit, tensor, &dense);
        if (split_stages(audit->split, tensor))
            continue;
        int64_t head = audit_operand(audit, tensor, &dense);
        assert_true(first_head < 0 || head == first_head); /* all of one piece */
        first_head = head;
    }
    assert_int_equal(ends != NULL, pass_takes(&audit->op.shape, audit->pass, TENSOR_ENDS));
    if (ends)
        audit_ends(audit, ends, first_head / audit->op.shape.heads);
    /* Two of lengths, and offsets for each tensor but the ends and a padded log-sum-exp. */
    const int tensors = audit->pass == PASS_FORWARD ? TENSOR_D_OUT : TENSOR_COUNT;
    assert_int_equal(tables, ragged ? tensors + 1 - audit->split->pads_log_sum_exp : 0);
    assert_true(scaled);
    assert_true(capped || audit->op.shape.soft_cap == 0);
    assert_true(rescaled || execution->kept == 1);
    audit->kept = execution->kept;
    assert_true(windowed || audit->op.shape.window == 0);
    assert_int_equal(random_words, audit->op.shape.dropout > 0 ? 2 : 0);
    assert_in_workspace(audit, execution->workspace, execution->workspace_bytes);
    assert_int_equal((uintptr_t)execution->workspace % (ragged ? 256 : 16), 0);
}

double audit_pass(const FusedAttention *fused, AttentionPass pass, int64_t workspace_bytes) {
    const AttentionSplit *split = &fused->splits[pass];
    const AttentionShape *shape = &split->whole;
    const int64_t heads = shape->batch * shape->heads;
    Audit audit = {audit_operation(shape),
                   pass,
                   audit_workspace(),
                   workspace_bytes,
                   split,
                   fused_seed_bytes(shape),
                   ragged_scratch_lay_out(split, pass, NULL).bytes,
                   0,
                   NEW(int, TENSOR_COUNT *heads),
                   1};
    recorder_watch(audit_execution, &audit);
    assert_true(fused_attention_takes(fused, pass, &audit.op));
    require(fused_attention_run(fused, pass, &audit.op, audit.workspace));
    recorder_watch(NULL, NULL);
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++)
        for (int64_t i = 0; tensor != TENSOR_ENDS && !split_stages(split, tensor) &&
                            pass_takes(shape, pass, tensor) && i < heads;
             i++)
            assert_int_equal(audit.visits[tensor * heads + i],
                             i % shape->heads < place_of(&audit.op, tensor).heads);
    free(audit.visits);
    return audit.kept;
}
