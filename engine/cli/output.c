#include <stdlib.h>

#include "engine/cli/commands/commands.h"

void command_print_json(json_t *value) {
    char *text = json_print(value);
    fputs(text, stdout);
    free(text);
    json_decref(value);
}
