/* The settings of rotary position embedding, and their several spellings in config.json. */
#pragma once

#include "base/json.h"

enum { MODEL_MAX_POSITIONS = 1 << 30 };

typedef enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeKind;

typedef struct {
    RopeKind kind;
    double theta, factor;
    double fraction;                /* of a head that is rotated */
    int64_t original_positions;     /* llama3 and YaRN */
    double low_factor, high_factor; /* llama3 */
    /* YaRN. The attention factor multiplies cosines and sines, and is 1 for the other kinds. */
    double beta_fast, beta_slow, attention_factor;
    bool truncate;
} RopeConfig;

/* What transformers 4 calls the base and the fraction. */
typedef enum {
    ROPE_SPELLING_LLAMA, /* rope_theta, and the whole head */
    ROPE_SPELLING_NEOX,  /* rotary_emb_base and rotary_pct */
    ROPE_SPELLING_NONE,  /* the family does not rotate */
} RopeSpelling;

/* Both take the whole config.json. The second writes the spellings of transformers 4 and 5. */
Status rope_config_read(const json_t *json, RopeSpelling spelling, int64_t max_positions,
                        RopeConfig *rope);
void rope_config_write(const RopeConfig *rope, RopeSpelling spelling, json_t *json);

/* Respells a config.json as transformers 4 has it, where no key hides another. */
void rope_config_respell(json_t *json, RopeSpelling spelling);
/* The name in that spelling of a top-level key, or NULL if it is not a rotary setting. */
const char *rope_config_key(const char *name, RopeSpelling spelling);
