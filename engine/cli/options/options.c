/* The command line. */
#include "engine/cli/options/options.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/numbers.h"
#include "engine/cli/options/foreign_options.h"

enum { MAX_NAME = 48, HELP_COLUMN = 30, HELP_WIDTH = 100 };

/* Levenshtein's, with '_' equal to '-'. */
static int distance(const char *typed, const char *name) {
    int row[MAX_NAME + 1], length = (int)strnlen(name, MAX_NAME);
    for (int j = 0; j <= length; j++)
        row[j] = j;
    for (int i = 0; typed[i]; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int changed = diagonal + ((typed[i] == '_' ? '-' : typed[i]) != name[j - 1]);
            diagonal = row[j];
            row[j] = (int)min64(changed, min64(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* A hint goes by the first option that it names. One that names none is about training. */
static bool suits(CommandBit command, const char *hint) {
    const char *flag = strstr(hint, "--");
    for (int i = 0; flag && i < option_count; i++) {
        size_t length = strlen(option_table[i].name);
        if (strncmp(flag + 2, option_table[i].name, length) == 0 && strchr(" ,;", flag[2 + length]))
            return option_table[i].commands & command;
    }
    return command & (COMMAND_TRAIN | COMMAND_PLAN);
}

const char *option_name_hint(CommandBit command, const char *name) {
    const char *hint = foreign_name_hint(name);
    return hint && suits(command, hint) ? hint : NULL;
}

/* A number that the option takes is ours, however it is written. */
const char *option_value_hint(const Option *option, const char *value) {
    if (option->type == TYPE_INTEGER && option_set(option, value, &(Options){0}) == OK)
        return NULL;
    return foreign_value_hint(option->name, value);
}

static bool is_only_for_plans(const char *name) {
    for (const Option *entry = option_table; entry < option_table + option_count; entry++)
        if (entry->commands == COMMAND_PLAN && distance(name, entry->name) == 0)
            return true;
    return false;
}

Status option_find(CommandBit command, const char *name, const Option **option) {
    const Option *nearest = NULL;
    int least = 3 + (strlen(name) > 8);
    for (const Option *entry = option_table; entry < option_table + option_count; entry++)
        if (entry->commands & command && distance(name, entry->name) < least) {
            least = distance(name, entry->name);
            nearest = entry;
        }
    const char *hint = least > 0 ? option_name_hint(command, name) : NULL;
    if (hint)
        return fail(ERROR_INPUT, "there is no option --%s, which is another trainer's: %s", name,
                    hint);
    if (least > 0 && is_only_for_plans(name))
        return fail(ERROR_INPUT, "there is no option --%s here; `tessera plan` has it", name);
    if (!nearest)
        return fail(ERROR_INPUT, "there is no option --%s; --help lists them", name);
    if (least > 0)
        return fail(ERROR_INPUT, "there is no option --%s; did you mean --%s?", name,
                    nearest->name);
    *option = nearest;
    return OK;
}

Origin option_origin(const Options *options, const char *name) {
    for (int i = 0; i < option_count; i++)
        if (strcmp(option_table[i].name, name) == 0)
            return options->origins[i];
    abort();
}

/* A script's later flag may overrule an earlier one. But to give a part of the data twice is to ask
 * for both. */
static Status repeat_flag(const Option *option, const char *value, Options *options) {
    int64_t *bits = (int64_t *)((char *)options + option->offset);
    json_t *before = option_get(option, options);
    Status status = option_set(option, value, options);
    json_t *now = option_get(option, options);
    bool changed = status == OK && option->type != TYPE_TEXTS && !json_equal(before, now);
    if (changed && option->type == TYPE_CHOICES)
        *bits |= json_integer_value(before);
    else if (changed && option->offset == offsetof(Options, field))
        status = fail(ERROR_INPUT, "--%s is given twice, as %s and %s, and takes only one",
                      option->name, json_bytes_value(before), value);
    else if (changed)
        log_warning("--%s is given more than once; the later value, %s, counts", option->name,
                    value);
    json_decref(before);
    json_decref(now);
    return status;
}

/* Takes one flag, and its value from the next argument if need be. */
static Status take_flag(CommandBit command, int count, char *const *arguments, int *at,
                        Options *options) {
    const char *flag = arguments[*at] + strspn(arguments[*at], "-"), *equals = strchr(flag, '=');
    const char *value = equals ? equals + 1 : NULL;
    const Option *option;
    TRY(option_find(command, path_format("%.*s", (int)strcspn(flag, "="), flag).text, &option));
    if (arguments[*at][1] != '-')
        return fail(ERROR_INPUT, "%s needs two dashes: --%s", arguments[*at], option->name);
    if (!value && option->type == TYPE_SWITCH)
        value = "true";
    else if (!value && *at + 1 < count && strncmp(arguments[*at + 1], "--", 2) != 0)
        value = arguments[++*at];
    if (!value)
        return fail(ERROR_INPUT, "--%s needs a value: %s", option->name, option->form);
    const char *hint = option_value_hint(option, value);
    if (hint)
        return fail(ERROR_INPUT, "--%s %s is axolotl's or TRL's: %s", option->name, value, hint);
    names_add(&options->typed, option->name);
    names_add(&options->typed, value);
    Origin *origin = &options->origins[option - option_table];
    if (*origin == FROM_FLAG)
        return repeat_flag(option, value, options);
    *origin = FROM_FLAG;
    return option_set(option, value, options);
}

Status options_parse(CommandBit command, int count, char *const *arguments, Options *options) {
    *options = (Options){0};
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (option->fallback)
            TRY(option_set(option, option->fallback, options));
    bool flags_ended = false;
    for (int at = 0; at < count; at++) {
        if (flags_ended || arguments[at][0] != '-' || arguments[at][1] == '\0')
            names_add(&options->arguments, arguments[at]);
        else if (strcmp(arguments[at], "--") == 0)
            flags_ended = true;
        else
            TRY(take_flag(command, count, arguments, &at, options));
    }
    if (options->config) {
        const Option *config;
        TRY(option_find(command, "config", &config));
        TRY(option_settle_paths(config, options));
        TRY(options_read_yaml(command, options->config, options));
    }
    return options_settle_paths(command, options);
}

void options_free(Options *options) {
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (option->type == TYPE_TEXT)
            free(*(char **)((char *)options + option->offset));
        else if (option->type == TYPE_TEXTS)
            names_free((Names *)((char *)options + option->offset));
    names_free(&options->arguments);
    names_free(&options->typed);
}

Status options_choose_one(const Options *options, const char *const *names, int *chosen) {
    Origin strongest = FROM_DEFAULT;
    int rival = -1;
    *chosen = 0;
    for (int i = 0; names[i]; i++) {
        const Option *option;
        TRY(option_find(COMMAND_TRAIN, names[i], &option));
        json_t *value = option_get(option, options);
        bool is_off = json_number_value(value) == 0 && strcmp(option->fallback, "0") == 0;
        Origin origin =
            json_is_number(value) && !is_off ? option_origin(options, names[i]) : FROM_DEFAULT;
        json_decref(value);
        if (origin > strongest)
            strongest = origin, *chosen = i, rival = -1;
        else if (origin == strongest && origin != FROM_DEFAULT)
            rival = i;
    }
    return rival < 0 ? OK
                     : fail(ERROR_INPUT, "--%s and --%s say the same thing; keep one",
                            names[*chosen], names[rival]);
}

static void print_wrapped(const char *text, int column) {
    while (*text) {
        int length = (int)strlen(text);
        if (length > HELP_WIDTH - HELP_COLUMN)
            for (length = HELP_WIDTH - HELP_COLUMN; text[length] != ' '; length--)
                continue;
        if (column >= HELP_COLUMN)
            column = printf("\n") - 1;
        printf("%*s%.*s", HELP_COLUMN - column, "", length, text);
        text += length + (text[length] == ' ');
        column = HELP_WIDTH;
    }
    printf("\n");
}

void options_print_help(CommandBit command) {
    const char *group = "";
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (!(option->commands & command))
            continue;
        if (strcmp(group, option->group) != 0)
            printf("\n%s:\n", group = option->group);
        bool shows_default = option->fallback && option->type != TYPE_SWITCH;
        print_wrapped(
            path_format(shows_default ? "%s (default: %s)" : "%s", option->help, option->fallback)
                .text,
            printf("  --%s %s", option->name, option->form));
    }
}
