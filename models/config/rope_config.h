/* Where config.json keeps the settings of rotary position embedding, in its several spellings. */
#pragma once

#include "models/config/rope_scaling.h"

/* The two types of layer that may have settings of their own. */
#define FULL_ATTENTION "full_attention"
#define SLIDING_ATTENTION "sliding_attention"

/* What transformers 4 calls the settings. */
typedef enum {
    ROPE_SPELLING_LLAMA, /* rope_theta, rope_scaling and partial_rotary_factor */
    ROPE_SPELLING_NEOX,  /* rotary_emb_base and rotary_pct */
    ROPE_SPELLING_PHI,   /* as Llama, but any scaling is LongRoPE */
    /* transformers 5 has an entry for each type of layer. Llama's keys are those of full ones. */
    ROPE_SPELLING_BY_TYPE,
    ROPE_SPELLING_ONLY_BY_TYPE, /* the family is newer than transformers 4 */
    ROPE_SPELLING_NONE,         /* the family does not rotate */
} RopeSpelling;

/* A family's spelling and defaults. */
typedef struct {
    RopeSpelling spelling;
    double theta, sliding_theta;   /* 0 for 10,000 */
    const char *sliding_theta_key; /* in transformers 4, or NULL */
    double fraction;               /* 0 if the family always rotates the whole head */
    const char *parameters;        /* rope_parameters as JSON, or NULL */
    bool scales_scores; /* by mscale_all_dim, which elsewhere only enters the attention factor */
} FamilyRope;

static inline bool rope_is_by_type(const FamilyRope *family) {
    return family->spelling == ROPE_SPELLING_BY_TYPE ||
           family->spelling == ROPE_SPELLING_ONLY_BY_TYPE;
}

/* Both take the whole config.json, and use `sliding` only if rope_is_by_type(). The second writes
 * the spellings of transformers 4 and 5. */
Status rope_config_read(const json_t *json, const FamilyRope *family, int64_t max_positions,
                        RopeConfig *rope, RopeConfig *sliding);
void rope_config_write(const FamilyRope *family, int64_t max_positions, const RopeConfig *rope,
                       const RopeConfig *sliding, json_t *json);

/* Copies to a written config.json the source's keys that lay positions over an image's grid
 * (mrope). They have no effect on text. */
void rope_config_carry(const FamilyRope *family, const json_t *source, json_t *json);

/* Respells a config.json as transformers 4 has it, where no key hides another. */
void rope_config_respell(json_t *json, const FamilyRope *family);
/* The name in that spelling of a top-level key, or NULL if it is not a rotary setting. */
const char *rope_config_key(const char *name, const FamilyRope *family);
/* Adds the names of those keys to an object. */
void rope_config_keys(const FamilyRope *family, json_t *keys);
