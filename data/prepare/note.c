#include "data/prepare/note.h"

#include <string.h>
#include <time.h>

#include "data/prepare/documents/effects.h"

json_t *date_to_json(ChatDate date) {
    return date.year ? json_sprintf("%04d-%02d-%02d", date.year, date.month, date.day) : NULL;
}

Status date_from_json(const json_t *object, const char *key, ChatDate *date) {
    const char *text = NULL;
    struct tm parts = {0};
    *date = (ChatDate){0};
    TRY(json_optional_string(object, key, &text));
    if (!text)
        return OK;
    const char *end = strptime(text, "%Y-%m-%d", &parts);
    if (!end || *end)
        return fail(ERROR_INPUT, "%s must be a date, such as 2025-01-31", key);
    *date = (ChatDate){parts.tm_year + 1900, parts.tm_mon + 1, parts.tm_mday};
    return OK;
}

Status note_read(const char *folder, Note *note) {
    Path path = path_join(folder, NOTE_NAME);
    json_t *json;
    *note = (Note){.effects = ALL_EFFECTS};
    if (!path_exists(path.text))
        return OK;
    TRY(json_read(path.text, &json));
    Status status = date_from_json(json, "date", &note->date);
    if (status == OK && json_present(json, "effects"))
        status = json_need_hex(json, "effects", &note->effects);
    json_decref(json);
    return error_context(status, "%s", path.text);
}

Status note_write(const char *folder, const Note *note) {
    if (!note->date.year && note->effects == ALL_EFFECTS)
        return OK;
    return json_save(path_join(folder, NOTE_NAME).text,
                     json_pack("{s:o*, s:o*}", "date", date_to_json(note->date), "effects",
                               note->effects == ALL_EFFECTS ? NULL : json_hex(note->effects)));
}
