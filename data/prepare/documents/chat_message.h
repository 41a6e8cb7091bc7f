/* One message, as OpenAI's or ShareGPT's data has it, in the form of conversation.h. */
#pragma once

#include "data/prepare/documents/row_json.h"

/* Fills the object `message`. `tools` may be NULL. `trained` changes only if the message says
 * whether to train on it. */
Status chat_message_read(RowReader *reader, json_t *given, const json_t *tools, json_t *message,
                         Trained *trained);
