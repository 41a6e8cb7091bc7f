/* Uniformly random tokens that are stored nowhere, for trying a job's speed and memory. */
#include <string.h>

#include "base/random.h"
#include "data/formats/readers/token_format.h"

#define TOKENS ((int64_t)1 << 40)

static bool recognises(const char *path, const unsigned char *start) {
    (void)start;
    return strcmp(path, SYNTHETIC_NAME) == 0;
}

static Status open_synthetic(TokenFile *file) {
    file->count = TOKENS;
    return OK;
}

static Status read_synthetic(TokenFile *file, int64_t first, int64_t count, int64_t *ids) {
    for (int64_t i = 0; i < count; i++)
        ids[i] = (int64_t)((random_bits(0, (uint64_t)(first + i)) >> 32) *
                               (uint64_t)file->hints.vocabulary >>
                           32);
    return OK;
}

const TokenFormat synthetic_format = {
    .name = "synthetic", .recognises = recognises, .open = open_synthetic, .read = read_synthetic};
