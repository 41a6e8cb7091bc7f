/* What a run keeps about how its rows were read, so that preparing them again gives the same
 * tokens. It is two optional keys of a checkpoint's manifest. */
#pragma once

#include "base/json.h"
#include "data/chat/chat_settings.h"

/* Zeroed, it is a new run's. */
typedef struct {
    ChatDate date;       /* that chat templates are given; zeros until one has taken it */
    bool tables_as_text; /* as a PrepareSettings' */
} ReadingRecord;

Status reading_record_from_json(const json_t *manifest, ReadingRecord *record);
void reading_record_to_json(const ReadingRecord *record, json_t *manifest);
