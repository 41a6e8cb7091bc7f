#include "data/tokenizer/classes.h"

#include <string.h>

#include "base/numbers.h"
#include "base/path.h"
#include "data/tokenizer/components/wordpiece.h"

#define QWEN_PATTERN                                                                               \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"                            \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN3_5_PATTERN                                                                            \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}"                    \
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define MISTRAL_PATTERN                                                                            \
    UPPER "*" LOWER "+|" UPPER "+" LOWER "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*"                \
          "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define METASPACE_MARK "\u2581"
#define END "\"<|endoftext|>\""
#define GPT_TOKENS "\"bos_token\": " END ", \"eos_token\": " END ", \"unk_token\": " END
#define QWEN_TOKENS "\"eos_token\": " END ", \"unk_token\": " END ", \"pad_token\": " END

/* transformers leaves the pattern of a smaller vocabulary alone. */
enum { LEAST_FIXED_VOCABULARY = 100000 };
enum { GPT2, NEOX, QWEN2, QWEN3_5, LLAMA, GEMMA, BERT, ROBERTA };

static const TokenizerClass classes[] = {
    [GPT2] = {.name = "GPT2Tokenizer", .defaults = "{" GPT_TOKENS "}"},
    [NEOX] = {.name = "GPTNeoXTokenizer",
              .defaults = "{" GPT_TOKENS ", \"pad_token\": \"<|padding|>\"}",
              .has_nfc = true},
    [QWEN2] = {.name = "Qwen2Tokenizer",
               .defaults = "{" QWEN_TOKENS "}",
               .has_nfc = true,
               .pattern = QWEN_PATTERN,
               .resets_special = true},
    [QWEN3_5] = {.name = "Qwen3_5Tokenizer",
                 .defaults = "{" QWEN_TOKENS "}",
                 .has_nfc = true,
                 .pattern = QWEN3_5_PATTERN},
    [LLAMA] = {.name = "LlamaTokenizer",
               .defaults =
                   "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": \"<unk>\"}",
               .pipeline = PIPELINE_METASPACE},
    [GEMMA] = {.name = "GemmaTokenizer",
               .defaults = "{\"bos_token\": \"<bos>\", \"eos_token\": \"<eos>\", \"unk_token\": "
                           "\"<unk>\", \"pad_token\": \"<pad>\", \"mask_token\": \"<mask>\"}",
               .pipeline = PIPELINE_MARKS},
    [BERT] = {.name = "BertTokenizer",
              .defaults = "{\"unk_token\": \"[UNK]\", \"sep_token\": \"[SEP]\", \"pad_token\": "
                          "\"[PAD]\", \"cls_token\": \"[CLS]\", \"mask_token\": \"[MASK]\"}",
              .pipeline = PIPELINE_WORDPIECE},
    [ROBERTA] = {.name = "RobertaTokenizer",
                 .defaults = "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": "
                             "\"<unk>\", \"sep_token\": \"</s>\", \"pad_token\": \"<pad>\", "
                             "\"cls_token\": \"<s>\", \"mask_token\": \"<mask>\"}"},
};

/* BertTokenizer's settings, and the normaliser's that they become. */
static const struct {
    const char *setting, *key;
    bool may_be_null; /* which is then its default; the others' is true */
} bert_settings[] = {{"do_lower_case", "lowercase", false},
                     {"tokenize_chinese_chars", "handle_chinese_chars", false},
                     {"strip_accents", "strip_accents", true}};

/* The class where the files name none. Other models then take tokenizer.json as it is. */
static const struct {
    const char *model_type;
    int class;
    ClassReason reason;
} model_classes[] = {{"gpt2", GPT2, CLASS_IMPLIED},
                     {"gpt_neox", NEOX, CLASS_IMPLIED},
                     {"qwen2", QWEN2, CLASS_FORCED},
                     {"qwen3", QWEN2, CLASS_IMPLIED},
                     {"qwen2_moe", QWEN2, CLASS_IMPLIED},
                     {"qwen3_moe", QWEN2, CLASS_IMPLIED},
                     {"qwen3_next", QWEN2, CLASS_IMPLIED},
                     {"qwen3_5", QWEN3_5, CLASS_IMPLIED},
                     {"qwen3_5_text", QWEN3_5, CLASS_IMPLIED},
                     {"qwen3_5_moe", QWEN3_5, CLASS_IMPLIED},
                     {"olmoe", NEOX, CLASS_IMPLIED},
                     {"gemma2", GEMMA, CLASS_IMPLIED},
                     {"gemma3", GEMMA, CLASS_IMPLIED},
                     {"gemma3_text", GEMMA, CLASS_IMPLIED},
                     {"bert", BERT, CLASS_IMPLIED},
                     {"roberta", ROBERTA, CLASS_IMPLIED}};

bool class_is_overruled(const char *model_type) {
    static const char *const types[] = {"mistral", "mixtral", "phi3",       "olmo2",
                                        "olmo3",   "granite", "deepseek_v3"};
    for (int i = 0; model_type && i < COUNT_OF(types); i++)
        if (strcmp(model_type, types[i]) == 0)
            return true;
    return false;
}

const TokenizerClass *class_named(const char *name) {
    for (int i = 0; i < COUNT_OF(classes); i++)
        if (strcmp(name, classes[i].name) == 0 ||
            strcmp(name, path_format("%sFast", classes[i].name).text) == 0)
            return &classes[i];
    return NULL;
}

bool class_is_plain(const char *name) {
    return strcmp(name, "PreTrainedTokenizerFast") == 0 || strcmp(name, "TokenizersBackend") == 0 ||
           strcmp(name, "PreTrainedTokenizer") == 0;
}

static bool has(const json_t *json, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(json, key));
    return value && strcmp(value, text) == 0;
}

static void add_steps(json_t *component, const char *list_key, json_t *steps) {
    const json_t *list = json_object_get(component, list_key);
    if (component && !has(component, "type", "Sequence"))
        json_array_append(steps, component);
    for (size_t i = 0; i < json_array_size(list); i++)
        add_steps(json_array_get(list, i), list_key, steps);
}

/* The normalisers and then the pre-tokenisers, in one list. */
static json_t *steps_of(const json_t *root) {
    json_t *steps = json_array();
    add_steps(json_present(root, "normalizer"), "normalizers", steps);
    add_steps(json_present(root, "pre_tokenizer"), "pretokenizers", steps);
    return steps;
}

static bool splits_by(const json_t *step, const char *pattern) {
    return has(step, "type", "Split") && has(step, "behavior", "Isolated") &&
           has(json_object_get(step, "pattern"), "Regex", pattern);
}

/* The ByteLevel step, if the pipeline is the class's but for add_prefix_space; or else NULL. */
static json_t *matching_byte_level(const TokenizerClass *class, const json_t *root) {
    json_t *steps = steps_of(root);
    size_t count = json_array_size(steps);
    json_t *last = json_array_get(steps, count - 1);
    bool same = count == (size_t) class->has_nfc + (class->pattern != NULL) + 1 &&
                (!class->has_nfc || has(json_array_get(steps, 0), "type", "NFC")) &&
                (!class->pattern || splits_by(json_array_get(steps, count - 2), class->pattern)) &&
                has(last, "type", "ByteLevel") &&
                json_is_false(json_object_get(last, "use_regex")) == (class->pattern != NULL) &&
                !json_is_true(json_object_get(json_object_get(root, "model"), "ignore_merges"));
    json_decref(steps);
    return same ? last : NULL;
}

bool class_has_prefix(const json_t *root) {
    json_t *steps = steps_of(root);
    bool prefix = false;
    for (size_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i);
        prefix |= has(step, "type", "Prepend") ||
                  ((has(step, "type", "ByteLevel") || has(step, "type", "Metaspace")) &&
                   !json_is_false(json_object_get(step, "add_prefix_space")) &&
                   !has(step, "prepend_scheme", "never"));
    }
    json_decref(steps);
    return prefix;
}

bool class_set_prefix(const TokenizerClass *class, json_t *root, bool prefix) {
    json_t *step = class->pipeline == PIPELINE_BYTE_LEVEL ? matching_byte_level(class, root) : NULL;
    return step && json_object_set_new(step, "add_prefix_space", json_boolean(prefix)) == 0;
}

static bool falls_back(const json_t *root) {
    return json_is_true(json_object_get(json_object_get(root, "model"), "byte_fallback"));
}

void class_set_metaspace(json_t *root, bool prefix, bool legacy) {
    if (!falls_back(root))
        return;
    const char *scheme = !prefix ? "never" : legacy ? "always" : "first";
    json_object_del(root, "normalizer");
    json_object_set_new(root, "pre_tokenizer",
                        json_pack("{s:s, s:s, s:s, s:b}", "type", "Metaspace", "replacement",
                                  METASPACE_MARK, "prepend_scheme", scheme, "split", false));
    json_object_set_new(root, "decoder",
                        json_pack("{s:s, s:[{s:s, s:{s:s}, s:s}, {s:s}, {s:s}, "
                                  "{s:s, s:s, s:i, s:i}]}",
                                  "type", "Sequence", "decoders", "type", "Replace", "pattern",
                                  "String", METASPACE_MARK, "content", " ", "type", "ByteFallback",
                                  "type", "Fuse", "type", "Strip", "content", " ", "start", prefix,
                                  "stop", 0));
}

bool class_would_fix_pattern(const json_t *root) {
    json_t *steps = json_array();
    add_steps(json_present(root, "pre_tokenizer"), "pretokenizers", steps);
    size_t size = json_object_size(json_object_get(json_object_get(root, "model"), "vocab")) +
                  json_array_size(json_object_get(root, "added_tokens"));
    bool fixes = size > LEAST_FIXED_VOCABULARY && json_array_size(steps) > 0 &&
                 !splits_by(json_array_get(steps, 0), MISTRAL_PATTERN);
    json_decref(steps);
    return fixes;
}

const TokenizerClass *class_of_wordpiece(const json_t *root) {
    return wordpiece_is_model(json_object_get(root, "model")) ? &classes[BERT] : NULL;
}

/* But for the settings in bert_settings. */
static bool is_berts_pipeline(const json_t *root) {
    const json_t *model = json_object_get(root, "model");
    const json_t *normalizer = json_object_get(root, "normalizer");
    return wordpiece_is_model(model) && has(model, "continuing_subword_prefix", WORDPIECE_PREFIX) &&
           json_integer_value(json_object_get(model, "max_input_chars_per_word")) ==
               WORDPIECE_CHARACTERS &&
           has(normalizer, "type", "BertNormalizer") &&
           !json_is_false(json_object_get(normalizer, "clean_text")) &&
           has(json_object_get(root, "pre_tokenizer"), "type", "BertPreTokenizer");
}

Status class_set_bert_normalizer(const json_t *values, json_t *root) {
    json_t *normalizer = json_object_get(root, "normalizer");
    if (!has(normalizer, "type", "BertNormalizer"))
        return OK;
    for (int i = 0; i < COUNT_OF(bert_settings); i++) {
        json_t *value = json_object_get(values, bert_settings[i].setting);
        TRY(json_optional_boolean(values, bert_settings[i].setting, &(bool){false}));
        if (json_is_boolean(value) || (value && bert_settings[i].may_be_null))
            json_object_set(normalizer, bert_settings[i].key, value);
    }
    return OK;
}

static bool is_berts_default(const json_t *root, int setting) {
    const json_t *value =
        json_present(json_object_get(root, "normalizer"), bert_settings[setting].key);
    return !value || (!bert_settings[setting].may_be_null && json_is_true(value));
}

static bool normalizes_as_bert(const json_t *config, const json_t *root) {
    for (int i = 0; i < COUNT_OF(bert_settings); i++)
        if (!json_object_get(config, bert_settings[i].setting) && !is_berts_default(root, i))
            return false;
    return is_berts_pipeline(root);
}

static bool has_default_tokens(const TokenizerClass *class, const json_t *root) {
    const json_t *added = json_object_get(root, "added_tokens");
    json_t *defaults = json_loads(class->defaults, 0, NULL), *token;
    const char *key;
    size_t found = 0, wanted = json_object_size(defaults);
    json_object_foreach(defaults, key, token) {
        size_t i = 0;
        while (i < json_array_size(added) &&
               !has(json_array_get(added, i), "content", json_string_value(token)))
            i++;
        found += i < json_array_size(added);
    }
    json_decref(defaults);
    return found == wanted;
}

json_t *class_encoder_settings(const json_t *root) {
    if (has(json_object_get(root, "post_processor"), "type", "RobertaProcessing") &&
        matching_byte_level(&classes[ROBERTA], root) && has_default_tokens(&classes[ROBERTA], root))
        return json_pack("{s:s, s:b}", "tokenizer_class", classes[ROBERTA].name, "add_prefix_space",
                         class_has_prefix(root));
    if (!is_berts_pipeline(root) || !json_present(root, "post_processor") ||
        !has_default_tokens(&classes[BERT], root))
        return NULL;
    json_t *settings = json_pack("{s:s}", "tokenizer_class", classes[BERT].name);
    for (int i = 0; i < COUNT_OF(bert_settings); i++)
        if (!is_berts_default(root, i))
            json_object_set(
                settings, bert_settings[i].setting,
                json_object_get(json_object_get(root, "normalizer"), bert_settings[i].key));
    return settings;
}

/* A split at spaces may follow, which finds none. */
static bool only_marks_spaces(const json_t *root) {
    json_t *steps = steps_of(root);
    const json_t *first = json_array_get(steps, 0), *second = json_array_get(steps, 1);
    bool only = json_array_size(steps) <= 2 && has(first, "content", METASPACE_MARK) &&
                has(json_object_get(first, "pattern"), "String", " ") &&
                (!second || (has(second, "type", "Split") &&
                             has(json_object_get(second, "pattern"), "String", " ")));
    json_decref(steps);
    return only;
}

/* Tessera follows the settings in `config` only for the class that it names. */
static bool splits_alike(const TokenizerClass *class, bool is_named, const json_t *config,
                         const json_t *root) {
    const json_t *prefix = json_present(config, "add_prefix_space"),
                 *step = json_object_get(root, "pre_tokenizer");
    if (class->pipeline == PIPELINE_WORDPIECE)
        return normalizes_as_bert(config, root);
    if (class->pipeline == PIPELINE_MARKS)
        return falls_back(root) && only_marks_spaces(root);
    if (class->pipeline == PIPELINE_BYTE_LEVEL)
        return matching_byte_level(class, root) &&
               ((is_named && prefix) || class_has_prefix(root) == json_is_true(prefix));
    return falls_back(root) &&
           (prefix || json_present(config, "legacy") ||
            (!json_present(root, "normalizer") && has(step, "prepend_scheme", "first") &&
             json_is_false(json_object_get(step, "split"))));
}

Status class_that_differs(const char *model_type, const TokenizerFiles *files,
                          const TokenizerClass **class, ClassReason *reason) {
    json_t *config, *root = NULL;
    *class = NULL;
    *reason = CLASS_NAMED;
    if (!files->data[FILE_TOKENIZER] || class_is_overruled(model_type))
        return OK;
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    const char *name = json_string_value(json_object_get(config, "tokenizer_class"));
    const TokenizerClass *named = name ? class_named(name) : NULL, *used = named;
    for (int i = 0; i < COUNT_OF(model_classes); i++)
        if (strcmp(model_type, model_classes[i].model_type) == 0 &&
            (!name || model_classes[i].reason == CLASS_FORCED)) {
            used = &classes[model_classes[i].class];
            *reason = model_classes[i].reason;
        }
    Status status = used ? tokenizer_files_json(files, FILE_TOKENIZER, &root) : OK;
    if (used && status == OK && !splits_alike(used, used == named, config, root))
        *class = used;
    json_decref(config);
    json_decref(root);
    return status;
}
