#include "tests/sample.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

static uint64_t program_key;
static bool thorough;

static uint64_t key_with(uint64_t key, const char *text) {
    for (; *text; text++)
        key = random_key(key, (unsigned char)*text);
    return key;
}

void sample_open(const char *name) {
    const char *seed = getenv("TESSERA_TEST_SEED"), *every = getenv("TESSERA_TEST_THOROUGH");
    if (!seed || !*seed)
        seed = "0";
    thorough = every && strcmp(every, "1") == 0;
    program_key = key_with(key_with(0, seed), name);
    if (thorough)
        puts("every case, with TESSERA_TEST_THOROUGH=1");
    else
        printf("a sample of the cases, with TESSERA_TEST_SEED=%s\n", seed);
}

bool sample_takes(const char *list, int64_t index, int one_in) {
    const uint64_t bits = random_bits(key_with(program_key, list), (uint64_t)(index / one_in));
    return thorough || (int64_t)(bits % (uint64_t)one_in) == index % one_in;
}
