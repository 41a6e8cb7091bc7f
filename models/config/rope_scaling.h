/* One set of rotary settings as a JSON object: a rope_scaling, a rope_parameters, or its entry for
 * one type of layer. */
#pragma once

#include "base/json.h"

enum { MODEL_MAX_POSITIONS = 1 << 30, ROPE_MAX_DIVISORS = 128 };

#define ROPE_THETA "rope_theta"
#define ROPE_FRACTION "partial_rotary_factor"
#define ROPE_ORIGINAL "original_max_position_embeddings"

typedef enum {
    ROPE_DEFAULT,
    ROPE_LINEAR,
    ROPE_LLAMA3,
    ROPE_YARN,
    ROPE_LONG, /* LongRoPE */
    /* Pairs span the whole head, with its frequencies, and those past the fraction stand still. */
    ROPE_PROPORTIONAL,
} RopeKind;

typedef struct {
    int64_t count;
    double of_pair[ROPE_MAX_DIVISORS];
} RopeDivisors;

typedef struct {
    RopeKind kind;
    double theta, factor;
    double fraction;                /* of a head that is rotated */
    int64_t original_positions;     /* llama3, YaRN and LongRoPE */
    double low_factor, high_factor; /* llama3 */
    double beta_fast, beta_slow;    /* YaRN */
    bool truncate;
    /* YaRN's weights for the rotary part and for the whole score, or 0. The attention factor has
     * their ratio. */
    double mscale, mscale_all_dim;
    /* It multiplies cosines and sines, and is 1 except for YaRN and LongRoPE. */
    double attention_factor;
    /* LongRoPE divides the frequencies by the second in a document that is longer than the original
     * positions, and by the first in any other. */
    RopeDivisors short_divisors, long_divisors;
} RopeConfig;

double yarn_magnitude(double factor, double weight);

/* Reads over what `rope` holds. `kinds` has a bit for each that the family takes. Original
 * positions that `rope` has already win over the object's. */
Status rope_scaling_read(const json_t *json, unsigned kinds, int64_t max_positions,
                         RopeConfig *rope);
/* All but theta and the fraction. */
json_t *rope_scaling_to_json(const RopeConfig *rope, int64_t max_positions);

/* The leading dimensions of a head that the rotation covers. Refuses a head that does not fit. */
Status rope_size(const RopeConfig *rope, int64_t head_size, int64_t *size);
