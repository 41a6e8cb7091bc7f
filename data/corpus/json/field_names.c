#include "data/corpus/json/field_names.h"

#include <stddef.h>

const char *const row_fields[] = {"text", "input_ids", "messages", "prompt", NULL};
const char *const row_companions[] = {
    "completion",          "labels",          "attention_mask",        "input_mask",
    "completion_mask",     "assistant_masks", "assistant_tokens_mask", "masked_lm_ids",
    "masked_lm_positions", "train",           BOUNDARY_FIELDS,         SYSTEM_FIELDS,
    VERDICT_FIELDS,        WEIGHT_FIELDS,     UNSUPPORTED_FIELDS,      NULL};
const char *const row_attachments[] = {"mask",   "image", "images", "audio",
                                       "audios", "video", "videos", NULL};
