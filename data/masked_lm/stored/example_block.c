#include "data/masked_lm/stored/example_block.h"

#include <assert.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"

int64_t example_block_bytes(int64_t seq_len) {
    return (int64_t)sizeof(ExampleBlock) + BLOCK_EXAMPLES * seq_len * (int64_t)sizeof(BlockToken);
}

ExampleBlock *example_block_create(EncoderLimits limits, int64_t seq_len) {
    ExampleBlock *block = NEW(ExampleBlock, 1);
    block->limits = limits;
    block->seq_len = seq_len;
    block->tokens = NEW(BlockToken, BLOCK_EXAMPLES * seq_len);
    return block;
}

void example_block_destroy(ExampleBlock *block) {
    if (block)
        free(block->tokens);
    free(block);
}

static Status check_ids(Integers ids, int64_t vocabulary, const char *what) {
    for (int64_t i = 0; i < ids.count; i++)
        if ((uint64_t)ids.values[i] >= (uint64_t)vocabulary)
            return fail(ERROR_INPUT,
                        "%s %lld is %lld, outside the model's vocabulary of %lld; use the model "
                        "that goes with the data's tokenizer",
                        what, (long long)i, (long long)ids.values[i], (long long)vocabulary);
    return OK;
}

static Status check_types(const StoredExample *example, int64_t types) {
    for (int64_t i = 0; example->types && i < example->tokens.count; i++)
        if ((uint64_t)example->types[i] >= (uint64_t)min64(types, UINT8_MAX + 1))
            return fail(ERROR_INPUT,
                        "token %lld has the token type %lld, and the model's type_vocab_size is "
                        "%lld",
                        (long long)i, (long long)example->types[i], (long long)types);
    return OK;
}

static Status check_positions(const StoredExample *example) {
    Integers positions = example->positions;
    int64_t end = example->origin + example->tokens.count;
    if (positions.count != example->labels.count)
        return fail(ERROR_INPUT, "it has %lld masked positions, and %lld labels for them",
                    (long long)positions.count, (long long)example->labels.count);
    for (const int64_t *at = positions.values; at < positions.values + positions.count; at++) {
        if (*at >= end)
            return fail(ERROR_INPUT,
                        "the masked position %lld is past the row's end: the example's last token "
                        "is at position %lld",
                        (long long)*at, (long long)end - 1);
        if (*at < example->origin)
            return fail(ERROR_INPUT,
                        "the masked position %lld is before the example's first token, at "
                        "position %lld",
                        (long long)*at, (long long)example->origin);
    }
    return OK;
}

static Status check_length(int64_t length, const ExampleBlock *block) {
    if (length == 0)
        return fail(ERROR_INPUT, "it has no tokens");
    if (length > block->limits.max_length)
        return fail(ERROR_INPUT, "it has %lld tokens, and the model has positions for %lld",
                    (long long)length, (long long)block->limits.max_length);
    if (length > block->seq_len)
        return fail(ERROR_INPUT,
                    "it has %lld tokens, more than --seq-len %lld; give the length that the file "
                    "was made for, which costs shorter examples nothing",
                    (long long)length, (long long)block->seq_len);
    return OK;
}

static Status check_example(const StoredExample *example, const ExampleBlock *block) {
    const int64_t *next = example->next_sentence;
    TRY(check_length(example->tokens.count, block));
    if (next && *next != NEXT_IS_TRUE && *next != NEXT_IS_RANDOM)
        return fail(ERROR_INPUT, "its next-sentence label is %lld, and not 0 or 1",
                    (long long)*next);
    TRY(check_ids(example->tokens, block->limits.vocabulary, "token"));
    TRY(check_types(example, block->limits.token_types));
    TRY(check_positions(example));
    return check_ids(example->labels, block->limits.vocabulary, "masked label");
}

Status example_block_add(ExampleBlock *block, const StoredExample *example) {
    assert(block->count < BLOCK_EXAMPLES);
    TRY(check_example(example, block));
    int index = block->count;
    BlockToken *tokens = block->tokens + block->starts[index];
    for (int64_t i = 0; i < example->tokens.count; i++)
        tokens[i] = (BlockToken){(int32_t)example->tokens.values[i], NO_TARGET,
                                 example->types ? (uint8_t)example->types[i] : 0};
    for (int64_t i = 0; i < example->positions.count; i++) {
        int64_t position = example->positions.values[i];
        BlockToken *token = &tokens[position - example->origin];
        if (token->target != NO_TARGET)
            return fail(ERROR_INPUT, "the masked position %lld is listed twice",
                        (long long)position);
        token->target = (int32_t)example->labels.values[i];
    }
    block->starts[index + 1] = block->starts[index] + example->tokens.count;
    block->next_sentence[index] =
        (int8_t)(example->next_sentence ? *example->next_sentence : NO_TARGET);
    block->count++;
    return OK;
}

void example_block_get(const ExampleBlock *block, int index, Example *example) {
    const BlockToken *tokens = block->tokens + block->starts[index];
    example->lengths[0] = (int32_t)(block->starts[index + 1] - block->starts[index]);
    example->label = block->limits.next_sentence ? block->next_sentence[index] : NO_TARGET;
    for (int32_t i = 0; i < example->lengths[0]; i++) {
        example->ids[i] = tokens[i].id;
        example->types[i] = tokens[i].type;
        example->targets[i] = tokens[i].target;
    }
}

uint64_t example_block_hash(const ExampleBlock *block, uint64_t seed) {
    size_t bytes = (size_t)block->starts[block->count] * sizeof *block->tokens;
    seed = XXH3_64bits_withSeed(block->next_sentence, (size_t)block->count, seed);
    return XXH3_64bits_withSeed(block->tokens, bytes, seed);
}
