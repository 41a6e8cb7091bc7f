/* The names of the fields that mean something in a row. A table is read for these columns alone. */
#pragma once

#include <stdbool.h>

/* Where other tools' packing records a row's documents, besides the attention mask. */
#define BOUNDARY_FIELDS                                                                            \
    "seq_lengths", "seq_lens", "seq_start_id", "input_pos", "cu_seqlens", "cu_seq_lens_q",         \
        "position_ids", "document_ids", "sequence_ids", "segment_ids", "seq_idx"
#define SYSTEM_FIELDS "system", "system_prompt", "system_message"
/* KTO's data marks a bad answer with false. A number there is a class, and says nothing of it. */
#define VERDICT_FIELDS "label", "kto_tag"
#define WEIGHT_FIELDS "weight", "loss_weight", "sample_weight"
/* Only a conversation has a place for these. */
#define CHAT_FIELDS "tools", "functions", "chat_template_kwargs"
#define UNSUPPORTED_FIELDS "history", "loss_mask"
/* These say what a row is wherever they are. The rest of `row_fields` may also be a list of rows,
 * or lie beside one. */
#define CERTAIN_FIELDS "text", "input_ids", "messages", "prompt"

/* A list that ends with NULL. */
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define EACH_NAME(name, ...) for (const char *const *(name) = NAMES(__VA_ARGS__); *(name); (name)++)

bool name_is_among(const char *name, const char *const *names);

/* The fields that hold a row's content unless --field names one, those that are read beside them,
 * and those of which it only matters whether they hold anything. Each ends with NULL. */
extern const char *const row_fields[], *const row_companions[], *const row_attachments[];
