#include "engine/run/exports/export_steps.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/output/place.h"
#include "checkpoint/hf/export_writer.h"
#include "checkpoint/sharded/format.h"

Path export_step_path(const char *target, int64_t step) {
    Path last = path_absolute(target);
    if (!place_has_room_beside(last.text))
        last = path_join(last.text, path_name(last.text).text);
    const char *suffix = export_writer_suffix(last.text);
    return path_format("%.*s-" STEP_NAME "%s", (int)(strlen(last.text) - strlen(suffix)), last.text,
                       (long long)step, suffix);
}

/* The number after the last "-step-"; 0 for none. */
static int64_t step_in(const char *name) {
    int64_t step = 0;
    for (const char *at = name; (at = strstr(at, "-step-")); at++)
        step = strtoll(at + strlen("-step-"), NULL, 10);
    return step;
}

Catalog export_steps_present(const char *target) {
    Catalog present = {0};
    Names names = {0};
    (void)folder_list(path_parent(export_step_path(target, 0).text).text, &names);
    for (int i = 0; i < names.count; i++) {
        int64_t step = step_in(names.items[i]);
        if (step <= 0)
            continue;
        Path path = export_step_path(target, step), draft = place_beside(path.text, DRAFT_SUFFIX);
        if (strcmp(names.items[i], path_name(path.text).text) == 0 ||
            strcmp(names.items[i], path_name(draft.text).text) == 0)
            APPEND(present.steps, present.count) = step;
    }
    names_free(&names);
    return present;
}
