/* Consecutive examples of the files, checked against the model. */
#pragma once

#include "data/masked_lm/encoder_input.h"

/* The unit of reading and of shuffling. Checkpoints count on the order that it gives. */
enum { BLOCK_EXAMPLES = 256 };

typedef struct {
    const int64_t *values;
    int64_t count;
} Integers;

/* As a file has it, without padding. */
typedef struct {
    Integers tokens;
    const int64_t *types; /* NULL for all 0 */
    Integers positions, labels;
    int64_t origin;               /* the position of its first token */
    const int64_t *next_sentence; /* or NULL */
} StoredExample;

typedef struct __attribute__((packed)) {
    int32_t id, target;
    uint8_t type;
} BlockToken;

typedef struct {
    EncoderLimits limits;
    int64_t seq_len;
    int count;
    int64_t starts[BLOCK_EXAMPLES + 1];
    int8_t next_sentence[BLOCK_EXAMPLES];
    BlockToken *tokens; /* [BLOCK_EXAMPLES · seq_len] */
} ExampleBlock;

int64_t example_block_bytes(int64_t seq_len);
ExampleBlock *example_block_create(EncoderLimits limits, int64_t seq_len);
/* Takes NULL too. */
void example_block_destroy(ExampleBlock *block);

/* The caller names the file and the row in a failure. */
Status example_block_add(ExampleBlock *block, const StoredExample *example);
void example_block_get(const ExampleBlock *block, int index, Example *example);
/* Of its examples, whatever files they are from. */
uint64_t example_block_hash(const ExampleBlock *block, uint64_t seed);
