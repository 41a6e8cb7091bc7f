/* One option's value, from text and to JSON. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "engine/cli/options/options.h"

typedef struct {
    const char *suffix;
    double factor;
} Scale;

static const Scale byte_scales[] = {
    {"", 1},         {"B", 1},      {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
    {"TiB", 0x1p40}, {"kB", 1e3},   {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12},
    {"K", 0x1p10},   {"M", 0x1p20}, {"G", 0x1p30},   {"T", 0x1p40}};

static const Scale count_scales[] = {{"k", 1e3}, {"M", 1e6}, {"B", 1e9}, {"G", 1e9}, {"T", 1e12}};

static bool allows_auto(const Option *option) {
    return option->type != TYPE_TEXT && strncmp(option->form, "auto|", 5) == 0;
}

static const char *choices_of(const Option *option) {
    return option->form + (allows_auto(option) ? 5 : 0);
}

static Path choice_at(const Option *option, int64_t index) {
    const char *at = choices_of(option);
    for (; index > 0 && *at; index--) {
        at += strcspn(at, "|,");
        at += *at != '\0';
    }
    return path_format("%.*s", (int)strcspn(at, "|,"), at);
}

/* Its place in the list, or -1. */
static int64_t find_choice(const Option *option, const char *text, size_t length) {
    for (int64_t index = 0;; index++) {
        Path choice = choice_at(option, index);
        if (!choice.text[0])
            return -1;
        if (strlen(choice.text) == length && strncasecmp(choice.text, text, length) == 0)
            return index;
    }
}

/* YAML writers turn on and off into true and false. */
static int64_t parse_truth(const char *text) {
    static const char *const words[] = {"false", "true", "off", "on", "no", "yes"};
    for (int i = 0; i < COUNT_OF(words); i++)
        if (strcasecmp(text, words[i]) == 0)
            return i % 2;
    return -1;
}

static int64_t parse_choices(const Option *option, const char *text) {
    int64_t bits = 0;
    for (size_t length; *text; text += length + strspn(text + length, ", ")) {
        length = strcspn(text, ", ");
        int64_t index = find_choice(option, text, length);
        if (index < 0)
            return -1;
        bits |= (int64_t)1 << index;
    }
    return bits;
}

static int64_t parse_word(const Option *option, const char *text) {
    if (option->type == TYPE_CHOICES)
        return parse_choices(option, text);
    if (option->type == TYPE_SWITCH || strcmp(choices_of(option), "off|on") == 0)
        return parse_truth(text);
    /* "off" among other choices, after the same treatment. */
    if (parse_truth(text) == 0)
        text = "off";
    return find_choice(option, text, strlen(text));
}

/* Seconds, or parts such as 1d, 3h, 50m and 30s. */
static double parse_duration(const char *text) {
    static const double seconds[] = {86400, 3600, 60, 1};
    double total = 0;
    for (const char *at = text; *at;) {
        char *end;
        double value = strtod(at, &end);
        const char *unit = *end ? strchr("dhms", *end) : NULL;
        if (end == at || value < 0 || (!unit && (*end || at != text)))
            return NAN;
        total += value * (!unit ? 1 : seconds[strlen("dhms") - strlen(unit)]);
        at = end + (unit != NULL);
    }
    return *text ? total : NAN;
}

static double parse_number(const Option *option, const char *text) {
    if (option->type == TYPE_DURATION)
        return parse_duration(text);
    char *end;
    double value = strtod(text, &end);
    if (end == text)
        return NAN;
    for (int i = 0; option->type == TYPE_BYTES && i < COUNT_OF(byte_scales); i++)
        if (strcasecmp(end + (*end == ' '), byte_scales[i].suffix) == 0)
            return floor(value * byte_scales[i].factor);
    for (int i = 0; option->type == TYPE_INTEGER && i < COUNT_OF(count_scales); i++)
        if (strcasecmp(end, count_scales[i].suffix) == 0)
            return round(value * count_scales[i].factor);
    return *end || (option->type == TYPE_INTEGER && value != floor(value)) ? NAN : value;
}

static Status reject_number(const Option *option, const char *text) {
    const char *or_auto = allows_auto(option) ? ", or auto" : "";
    if (option->type == TYPE_BYTES || option->type == TYPE_DURATION)
        return fail(ERROR_INPUT, "--%s is '%s'; it must be a %s%s", option->name, text,
                    option->type == TYPE_BYTES ? "size such as 80GiB"
                                               : "time such as 90, 45m or 3h50m",
                    or_auto);
    return fail(ERROR_INPUT, "--%s is '%s'; it must be a %snumber from %s to %s%s", option->name,
                text, option->type == TYPE_INTEGER ? "whole " : "", digits_of(option->min).text,
                digits_of(option->max).text, or_auto);
}

static bool is_real(const Option *option) {
    return option->type == TYPE_REAL || option->type == TYPE_DURATION;
}

Status option_set(const Option *option, const char *text, Options *options) {
    void *field = (char *)options + option->offset;
    double value = AUTO;
    if (option->type == TYPE_TEXT) {
        if (!*text && strcmp(option->form, "TEXT") != 0)
            return fail(ERROR_INPUT, "--%s is empty", option->name);
        free(*(char **)field);
        *(char **)field = memory_format("%s", text);
        return OK;
    }
    if (option->type == TYPE_TEXTS) {
        if (!*text)
            return fail(ERROR_INPUT, "--%s is empty", option->name);
        names_add(field, text);
        return OK;
    }
    if (allows_auto(option) && strcasecmp(text, "auto") == 0) {
        value = AUTO;
    } else if (option->type >= TYPE_CHOICE) {
        if ((value = (double)parse_word(option, text)) < 0)
            return fail(ERROR_INPUT, "--%s is '%s'; it takes %s", option->name, text,
                        *option->form ? option->form : "true|false");
    } else {
        value = parse_number(option, text);
        if (!(value >= option->min && value <= option->max))
            return reject_number(option, text);
    }
    if (is_real(option))
        *(double *)field = value;
    else
        *(int64_t *)field = (int64_t)value;
    return OK;
}

static json_t *list_of(const Names *names) {
    json_t *list = names->count ? json_array() : NULL;
    for (int i = 0; i < names->count; i++)
        json_array_append_new(list, json_bytes(names->items[i]));
    return list;
}

json_t *option_get(const Option *option, const Options *options) {
    const void *field = (const char *)options + option->offset;
    if (option->type == TYPE_TEXT)
        return *(char *const *)field ? json_bytes(*(char *const *)field) : NULL;
    if (option->type == TYPE_TEXTS)
        return list_of(field);
    if (is_real(option))
        return *(const double *)field == AUTO ? json_string("auto")
                                              : json_real(*(const double *)field);
    int64_t value = *(const int64_t *)field;
    if (value == AUTO)
        return json_string("auto");
    if (option->type == TYPE_CHOICE)
        return json_string(choice_at(option, value).text);
    return option->type == TYPE_SWITCH ? json_boolean(value) : json_integer(value);
}

Path option_choice(const char *name, int64_t value) {
    for (int i = 0; i < option_count; i++)
        if (strcmp(option_table[i].name, name) == 0)
            return choice_at(&option_table[i], value);
    abort();
}

json_t *options_to_json(const Options *options) {
    json_t *object = json_object();
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        json_t *value = option->commands & COMMAND_TRAIN && option->role != ROLE_LAUNCH
                            ? option_get(option, options)
                            : NULL;
        if (value)
            json_object_set_new(object, option->name, value);
    }
    return object;
}
