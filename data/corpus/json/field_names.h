/* The names of the fields that mean something in a row. A table is read for these columns alone. */
#pragma once

/* Where other tools' packing records a row's documents, besides the attention mask. */
#define BOUNDARY_FIELDS                                                                            \
    "seq_lengths", "seq_lens", "seq_start_id", "input_pos", "cu_seqlens", "cu_seq_lens_q",         \
        "position_ids", "document_ids", "sequence_ids", "segment_ids", "seq_idx"
#define SYSTEM_FIELDS "system", "system_prompt", "system_message"
/* KTO's data marks a bad answer with false. A number there is a class, and says nothing of it. */
#define VERDICT_FIELDS "label", "kto_tag"
#define WEIGHT_FIELDS "weight", "loss_weight", "sample_weight"
#define UNSUPPORTED_FIELDS "tools", "functions", "history", "chat_template_kwargs", "loss_mask"

/* The fields that hold a row's content unless --field names one, those that are read beside them,
 * and those of which it only matters whether they hold anything. Each ends with NULL. */
extern const char *const row_fields[], *const row_companions[], *const row_attachments[];
