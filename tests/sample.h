/* A seeded sample of a test program's slower cases.
 *
 * TESSERA_TEST_SEED is any text, such as a commit's hash. The same text gives the same sample.
 * TESSERA_TEST_THOROUGH=1 takes every case.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Reads the environment and prints what it found. Programs with different `name`s take different
 * samples, so that between them they cover more. */
void sample_open(const char *name);

/* Whether to run case number `index` of the list called `list`. Exactly one of each `one_in`
 * consecutive cases is taken, so a sample spans its list and takes about as long for any seed. */
bool sample_takes(const char *list, int64_t index, int one_in);
