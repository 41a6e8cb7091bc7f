/* What a folder of shards records of its making, in a file that it has only if there is something
 * to record. */
#pragma once

#include "base/json.h"
#include "data/chat/chat_settings.h"

#define NOTE_NAME "prepared.json"

typedef struct {
    ChatDate date; /* that the template was given; zeros if it took none */
    uint64_t
        effects; /* as in documents/effects.h; all of them unless they are still to be checked */
} Note;

/* A folder without the file gives no date, and all effects. */
Status note_read(const char *folder, Note *note);
Status note_write(const char *folder, const Note *note);

/* As 2025-01-31; NULL for zeros. */
json_t *date_to_json(ChatDate date);
/* Zeros if the key is missing. */
Status date_from_json(const json_t *object, const char *key, ChatDate *date);
