#include "engine/cli/inspect/report.h"

#include <stdlib.h>
#include <string.h>

#include "base/escape.h"

long long report_number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

const char *report_text(const json_t *object, const char *key) {
    const char *value = json_bytes_value(json_object_get(object, key));
    return value ? value : "";
}

void report_print(const Options *options, json_t *report,
                  void (*print_text)(const json_t *report)) {
    if (options->json)
        report_print_json(json_incref(report));
    else
        print_text(report);
    json_decref(report);
}

void report_print_json(json_t *report) {
    char *text = json_print(report);
    print_block(text, (int64_t)strlen(text));
    free(text);
    json_decref(report);
}
