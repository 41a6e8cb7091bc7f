#include "data/corpus/json/field_names.h"

#include <stddef.h>
#include <string.h>

const char *const row_fields[] = {CERTAIN_FIELDS, "conversations", "conversation",
                                  "instruction",  "rejected",      NULL};
const char *const row_companions[] = {"completion",
                                      "chosen",
                                      "input",
                                      "output",
                                      "labels",
                                      "attention_mask",
                                      "input_mask",
                                      "completion_mask",
                                      "assistant_masks",
                                      "assistant_tokens_mask",
                                      "masked_lm_ids",
                                      "masked_lm_positions",
                                      "train",
                                      BOUNDARY_FIELDS,
                                      SYSTEM_FIELDS,
                                      VERDICT_FIELDS,
                                      WEIGHT_FIELDS,
                                      CHAT_FIELDS,
                                      UNSUPPORTED_FIELDS,
                                      NULL};
const char *const row_attachments[] = {"mask",   "image", "images", "audio",
                                       "audios", "video", "videos", NULL};

bool name_is_among(const char *name, const char *const *names) {
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names;
}
