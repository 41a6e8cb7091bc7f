#include "data/tokenizer/components/stages.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/path.h"
#include "data/tokenizer/components/component.h"
#include "data/tokenizer/text/replace.h"
#include "data/tokenizer/text/versions.h"

/* GPT-2's, which ByteLevel has built in. */
#define BYTE_LEVEL_PATTERN                                                                         \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

static Status add_stage(Stages *stages, Stage stage) {
    if (stages->byte_level)
        return fail(ERROR_INPUT, "it is not supported after ByteLevel");
    if (stages->count == MAX_STAGES)
        return fail(ERROR_INPUT, "the pipeline has more than %d stages", MAX_STAGES);
    stages->items[stages->count++] = stage;
    return OK;
}

static Status add_split(Stages *stages, Stage stage, const char *source, bool literal) {
    stage.kind = STAGE_SPLIT;
    TRY(add_stage(stages, stage));
    return pattern_compile(source, literal, &stages->items[stages->count - 1].pattern);
}

static Status read_nfc(const json_t *json, void *stages) {
    (void)json;
    return add_stage(stages, (Stage){.kind = STAGE_NORMAL_FORM, .form = FORM_NFC});
}

static Status read_bert_normalizer(const json_t *json, void *stages) {
    CharacterRules before = {.cleans = true, .spaces_ideographs = true}, after = {.lowers = true};
    TRY(json_optional_boolean(json, "clean_text", &before.cleans));
    TRY(json_optional_boolean(json, "handle_chinese_chars", &before.spaces_ideographs));
    TRY(json_optional_boolean(json, "lowercase", &after.lowers));
    after.drops_marks = after.lowers;
    TRY(json_optional_boolean(json, "strip_accents", &after.drops_marks));
    TRY(add_stage(stages, (Stage){.kind = STAGE_CHARACTERS, .rules = before}));
    if (after.drops_marks)
        TRY(add_stage(stages, (Stage){.kind = STAGE_NORMAL_FORM, .form = FORM_NFD}));
    return add_stage(stages, (Stage){.kind = STAGE_CHARACTERS, .rules = after});
}

static Status read_bert_words(const json_t *json, void *stages) {
    (void)json;
    return add_stage(stages, (Stage){.kind = STAGE_WORDS});
}

static Status read_prepend(const json_t *json, void *stages) {
    Stage stage = {.kind = STAGE_PREPEND};
    TRY(component_character(json, "prepend", &stage.to));
    return add_stage(stages, stage);
}

static Status read_replace(const json_t *json, void *stages) {
    Stage stage = {.kind = STAGE_REPLACE};
    TRY(component_replace(json, &stage.from, &stage.to));
    return add_stage(stages, stage);
}

static Status read_byte_level(const json_t *json, void *target) {
    Stages *stages = target;
    bool prepends = true, splits = true;
    if (stages->byte_level)
        return fail(ERROR_INPUT, "it is not supported twice");
    TRY(json_optional_boolean(json, "add_prefix_space", &prepends));
    TRY(json_optional_boolean(json, "use_regex", &splits));
    if (prepends)
        TRY(add_stage(stages,
                      (Stage){.kind = STAGE_PREPEND, .to = {" ", 1}, .unless_there = true}));
    if (splits)
        TRY(add_split(stages, (Stage){0}, BYTE_LEVEL_PATTERN, false));
    stages->byte_level = true;
    return OK;
}

static Status read_split(const json_t *json, void *stages) {
    const json_t *pattern = json_object_get(json, "pattern");
    const char *behavior, *source;
    bool invert = false, literal = json_present(pattern, "String");
    TRY(error_context(component_check_keys(pattern, literal ? "String" : "Regex"), "pattern"));
    TRY(error_context(component_string(pattern, literal ? "String" : "Regex", &source), "pattern"));
    TRY(component_string(json, "behavior", &behavior));
    TRY(json_optional_boolean(json, "invert", &invert));
    bool removes = strcmp(behavior, "Removed") == 0;
    bool joins = strcmp(behavior, "MergedWithPrevious") == 0 && !invert;
    if (!removes && !joins && strcmp(behavior, "Isolated") != 0)
        return fail(ERROR_INPUT,
                    "behavior %.60s is not supported; Isolated and Removed are, and "
                    "MergedWithPrevious without invert",
                    behavior);
    return add_split(
        stages,
        (Stage){.no_matches = removes && !invert, .no_gaps = removes && invert, .joins = joins},
        source, literal);
}

static Status read_digits(const json_t *json, void *stages) {
    bool individual = false;
    TRY(json_optional_boolean(json, "individual_digits", &individual));
    return add_split(stages, (Stage){0},
                     individual ? "[" NUMERIC_CLASS "]" : "[" NUMERIC_CLASS "]+", false);
}

static Status read_metaspace(const json_t *json, void *target) {
    Stages *stages = target;
    Metaspace metaspace;
    TRY(component_metaspace(json, &metaspace));
    if (stages->count != stages->normalized_stage + 1)
        return fail(ERROR_INPUT, "it is not supported after another pre-tokeniser");
    Character mark = metaspace.replacement;
    TRY(add_stage(stages, (Stage){.kind = STAGE_REPLACE, .from = {" ", 1}, .to = mark}));
    if (metaspace.prepends)
        TRY(add_stage(stages, (Stage){.kind = STAGE_PREPEND,
                                      .to = mark,
                                      .unless_there = true,
                                      .first_only = metaspace.first_only}));
    if (!metaspace.splits)
        return OK;
    unsigned code = (unsigned)utf8_next(mark.text, &(int64_t){0});
    return add_split(stages, (Stage){0}, path_format("\\x{%X}[^\\x{%X}]*", code, code).text, false);
}

static const ComponentType normalizers[] = {
    {"BertNormalizer", "clean_text handle_chinese_chars strip_accents lowercase",
     read_bert_normalizer},
    {"NFC", "", read_nfc},
    {"Prepend", "prepend", read_prepend},
    {"Replace", REPLACE_KEYS, read_replace},
};

static const ComponentType pre_tokenizers[] = {
    {"BertPreTokenizer", "", read_bert_words},
    {"ByteLevel", BYTE_LEVEL_KEYS, read_byte_level},
    {"Digits", "individual_digits", read_digits},
    {"Metaspace", METASPACE_KEYS, read_metaspace},
    {"Split", "pattern behavior invert", read_split},
};

Status stages_read(const json_t *root, Stages *stages) {
    TRY(add_stage(stages, (Stage){.kind = STAGE_ADDED, .added = &stages->added_raw}));
    TRY(component_read(
        root, &(ComponentKind){"normalizer", "normalizers", normalizers, COUNT_OF(normalizers)},
        stages));
    stages->normalized_stage = stages->count;
    TRY(add_stage(stages, (Stage){.kind = STAGE_ADDED, .added = &stages->added_normalized}));
    return component_read(root,
                          &(ComponentKind){"pre_tokenizer", "pretokenizers", pre_tokenizers,
                                           COUNT_OF(pre_tokenizers)},
                          stages);
}

void stages_free(Stages *stages) {
    token_trie_free(&stages->added_raw);
    token_trie_free(&stages->added_normalized);
    for (int i = 0; i < stages->count; i++)
        pattern_free(stages->items[i].pattern);
}

void stage_rewrite(const Stage *stage, const char *text, int64_t bytes, Text *result) {
    if (stage->kind == STAGE_NORMAL_FORM) {
        normal_form_add(stage->form, text, bytes, result);
    } else if (stage->kind == STAGE_CHARACTERS) {
        bert_text_map(stage->rules, text, bytes, result);
    } else if (stage->kind == STAGE_REPLACE) {
        text_add_replaced(result, text, bytes, stage->from.text, stage->from.bytes, stage->to.text,
                          stage->to.bytes);
    } else {
        text_add(result, stage->to.text, stage->to.bytes);
        text_add(result, text, bytes);
    }
}

/* The normalisers lie between the two searches for added tokens. */
Text stages_normalize(const Stages *stages, const char *text, int64_t bytes) {
    Text result = {0};
    text_add(&result, text, bytes);
    for (int i = 1; i < stages->normalized_stage && result.bytes > 0; i++) {
        Text input = result;
        result = (Text){0};
        stage_rewrite(&stages->items[i], input.data, input.bytes, &result);
        free(input.data);
    }
    return result;
}
