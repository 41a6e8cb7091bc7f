#include "engine/cli/options/hint_list.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/path.h"

/* A few hints go on the error's own line. More get a line of the log each. */
enum { INLINE_HINTS = 3, MAX_KEYS_BYTES = 400 };

typedef struct Hint {
    const char *hint;
    char keys[MAX_KEYS_BYTES + 128];
    int keys_left_out;
} Hint;

void hint_list_add(HintList *hints, const char *key, const char *hint) {
    int place = 0;
    while (place < hints->count && strcmp(hints->items[place].hint, hint) != 0)
        place++;
    if (place == hints->count)
        APPEND(hints->items, hints->count) = (Hint){.hint = hint};
    Hint *item = &hints->items[place];
    size_t used = strlen(item->keys);
    if (used > MAX_KEYS_BYTES)
        item->keys_left_out++;
    else
        snprintf(item->keys + used, sizeof item->keys - used, "%s%.100s", used ? ", " : "", key);
}

Status hint_list_refuse(const HintList *hints) {
    Path text = {""};
    bool is_inline = hints->count <= INLINE_HINTS;
    for (int i = 0; i < hints->count; i++) {
        const Hint *item = &hints->items[i];
        Path more =
            item->keys_left_out ? path_format(" and %d more", item->keys_left_out) : (Path){""};
        if (is_inline)
            text = path_format("%s%s%s%s: %s", text.text, i ? ". " : "", item->keys, more.text,
                               item->hint);
        else
            log_info("  %s%s: %s", item->keys, more.text, item->hint);
    }
    return fail(ERROR_INPUT, "it has another trainer's keys, and takes the names of our flags. %s",
                is_inline ? text.text : "The lines above say what to write for each");
}

void hint_list_free(HintList *hints) {
    free(hints->items);
    *hints = (HintList){0};
}
