#include "models/config/presets.h"

#include <assert.h>
#include <ctype.h>
#include <string.h>

#include "base/numbers.h"
#include "models/config/family.h"

// clang-format off
#define SHAPE(vocabulary, hidden, wide, layers, heads, positions) \
    "'vocab_size': " #vocabulary ", 'hidden_size': " #hidden ", 'intermediate_size': " #wide "," \
    "'num_hidden_layers': " #layers ", 'num_attention_heads': " #heads "," \
    "'max_position_embeddings': " #positions
#define KV(heads) ", 'num_key_value_heads': " #heads
#define ENDS(begin, end) ", 'bos_token_id': " #begin ", 'eos_token_id': " #end
#define TIED ", 'tie_word_embeddings': true"

#define LLAMA2 ", 'rms_norm_eps': 1e-5" ENDS(1, 2)
#define LLAMA3 KV(8) ", 'rms_norm_eps': 1e-5, 'rope_theta': 500000" ENDS(128000, 128001)
#define LONG(factor) \
    ", 'rope_scaling': {'rope_type': 'llama3', 'factor': " #factor ", 'low_freq_factor': 1," \
    "'high_freq_factor': 4, 'original_max_position_embeddings': 8192}"
#define QWEN ", 'rope_theta': 1000000" ENDS(151643, 151643)
#define QWEN3 KV(8) ", 'head_dim': 128" QWEN
#define GPT2(hidden, layers, heads) \
    "'n_embd': " #hidden ", 'n_layer': " #layers ", 'n_head': " #heads ENDS(50256, 50256)
#define PYTHIA ENDS(0, 0)

#define HEAD(size) ", 'head_dim': " #size
#define WINDOW(size) ", 'sliding_window': " #size
#define THETA(base) ", 'rope_theta': " #base
#define FOUR(text) text ", " text ", " text ", " text

#define GEMMA(head, scalar) HEAD(head) ", 'query_pre_attn_scalar': " #scalar ENDS(2, 1)
#define GEMMA3_LONG WINDOW(1024) ", 'rope_scaling': {'rope_type': 'linear', 'factor': 8}"
#define GEMMA4 ", 'final_logit_softcapping': 30" ENDS(2, 1)
#define GEMMA4_EDGE(shared) GEMMA4 ", 'num_kv_shared_layers': " #shared
#define GEMMA4_LARGE(global_kv) \
    GEMMA4 WINDOW(1024) ", 'attention_k_eq_v': true, 'num_global_key_value_heads': " #global_kv
#define NO_LAYER_INPUT ", 'hidden_size_per_layer_input': 0"
#define GEMMA4_EXPERTS \
    ", 'enable_moe_block': true, 'top_k_experts': 8, 'num_experts': 128, 'moe_intermediate_size': 704"
#define ONE_IN_FIVE FOUR("'sliding_attention'") ", 'full_attention'"
#define GEMMA4_E2B_LAYERS \
    ", 'layer_types': [" FOUR(ONE_IN_FIVE) ", " ONE_IN_FIVE ", " ONE_IN_FIVE ", " ONE_IN_FIVE "]"
#define PHI4_MINI_ROPE \
    ", 'partial_rotary_factor': 0.75, 'rope_scaling': {'rope_type': 'longrope'," \
    "'short_factor': [" FOUR(FOUR("1, 1, 1")) "], 'long_factor': [" \
    "1, 1.118320672, 1.250641126, 1.398617824, 1.564103225, 1.74916897, 1.956131817, 2.187582649," \
    "2.446418898, 2.735880826, 3.059592084, 3.421605075, 3.826451687, 4.279200023, 4.785517845," \
    "5.351743533, 5.984965424, 6.693110555, 7.485043894, 8.370679318, 9.36110372, 10.4687158," \
    "11.70738129, 13.09260651, 14.64173252, 16.37415215, 18.31155283, 20.47818807, 22.90118105," \
    "25.61086418, 28.64115884, 32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71," \
    "32.93, 32.97, 33.28, 33.49, 33.5, 44.16, 47.77" "]}"
#define OLMO2 ", 'rms_norm_eps': 1e-6" THETA(500000) ENDS(null, 100257)
#define OLMO3 \
    OLMO2 ", 'rope_scaling': {'rope_type': 'yarn', 'factor': 8," \
    "'original_max_position_embeddings': 8192}"
#define GRANITE(attention, logits) \
    KV(8) THETA(10000000) TIED ENDS(0, 0) ", 'rms_norm_eps': 1e-5, 'embedding_multiplier': 12," \
    "'residual_multiplier': 0.22, 'attention_multiplier': " #attention ", 'logits_scaling': " #logits

#define CHOOSE(chosen, count) ", 'num_experts_per_tok': " #chosen ", 'num_experts': " #count
#define EXPERTS(chosen, count, wide) CHOOSE(chosen, count) ", 'moe_intermediate_size': " #wide
#define SHARED(wide) ", 'shared_expert_intermediate_size': " #wide
#define BALANCE(coefficient) ", 'router_aux_loss_coef': " #coefficient
#define RESCALED ", 'norm_topk_prob': true"
#define QWEN3_MOE KV(4) HEAD(128) RESCALED QWEN
#define GPT_OSS(count) CHOOSE(4, count) BALANCE(0.9) ENDS(null, 200002)
#define QWEN35(hidden, layers, heads, kv_heads, value_heads) \
    "'vocab_size': 248320, 'max_position_embeddings': 262144, 'hidden_size': " #hidden "," \
    "'num_hidden_layers': " #layers ", 'num_attention_heads': " #heads KV(kv_heads) "," \
    "'linear_num_value_heads': " #value_heads THETA(10000000) ENDS(null, 248044)
#define WIDE(wide) ", 'intermediate_size': " #wide
#define DEEPSEEK_V3 \
    ", 'rope_scaling': {'rope_type': 'yarn', 'factor': 40, 'mscale': 1, 'mscale_all_dim': 1," \
    "'original_max_position_embeddings': 4096}" ENDS(0, 1)
#define MOONLIGHT \
    ", 'q_lora_rank': null, 'first_k_dense_replace': 1, 'n_routed_experts': 64," \
    "'num_experts_per_tok': 6, 'moe_intermediate_size': 1408, 'n_shared_experts': 2, 'n_group': 1," \
    "'topk_group': 1, 'routed_scaling_factor': 2.446, 'rms_norm_eps': 1e-5" THETA(50000) \
    ENDS(163584, 163586)

/* Each body is that of a config.json, with ' for ". */
static const struct {
    const char *name, *family, *body;
} presets[] = {
    {"tiny", "llama", SHAPE(257, 128, 384, 4, 4, 2048) KV(2) ENDS(null, 256)},
    {"tiny-moe", "qwen3_moe", SHAPE(257, 128, 384, 4, 4, 2048) KV(2) EXPERTS(2, 8, 192) RESCALED ENDS(null, 256)},
    {"llama-40m", "llama", SHAPE(16384, 512, 1408, 8, 8, 2048) KV(4)},
    {"llama2-7b", "llama", SHAPE(32000, 4096, 11008, 32, 32, 4096) LLAMA2},
    {"llama2-13b", "llama", SHAPE(32000, 5120, 13824, 40, 40, 4096) LLAMA2},
    {"llama2-70b", "llama", SHAPE(32000, 8192, 28672, 80, 64, 4096) KV(8) LLAMA2},
    {"llama3-1b", "llama", SHAPE(128256, 2048, 8192, 16, 32, 131072) LLAMA3 LONG(32) TIED},
    {"llama3-3b", "llama", SHAPE(128256, 3072, 8192, 28, 24, 131072) LLAMA3 LONG(32) TIED},
    {"llama3-8b", "llama", SHAPE(128256, 4096, 14336, 32, 32, 8192) LLAMA3},
    {"llama3-70b", "llama", SHAPE(128256, 8192, 28672, 80, 64, 8192) LLAMA3},
    {"llama3.1-8b", "llama", SHAPE(128256, 4096, 14336, 32, 32, 131072) LLAMA3 LONG(8)},
    {"llama3.1-70b", "llama", SHAPE(128256, 8192, 28672, 80, 64, 131072) LLAMA3 LONG(8)},
    {"llama3.1-405b", "llama", SHAPE(128256, 16384, 53248, 126, 128, 131072) LLAMA3 LONG(8)},

    {"mistral-7b", "mistral", SHAPE(32000, 4096, 14336, 32, 32, 32768) KV(8) LLAMA2},
    {"mixtral-8x7b", "mixtral", SHAPE(32000, 4096, 14336, 32, 32, 32768) BALANCE(0.02) LLAMA2},
    {"mixtral-8x22b", "mixtral", SHAPE(32000, 6144, 16384, 56, 48, 65536) LLAMA2},

    {"qwen1.5-moe-a2.7b", "qwen2_moe", SHAPE(151936, 2048, 5632, 24, 16, 32768) EXPERTS(4, 60, 1408) SHARED(5632) QWEN},
    {"qwen2-57b-a14b", "qwen2_moe", SHAPE(151936, 3584, 18944, 28, 28, 131072) KV(4) EXPERTS(8, 64, 2560) SHARED(20480) QWEN},

    {"qwen2.5-0.5b", "qwen2", SHAPE(151936, 896, 4864, 24, 14, 32768) KV(2) QWEN TIED},
    {"qwen2.5-1.5b", "qwen2", SHAPE(151936, 1536, 8960, 28, 12, 131072) KV(2) QWEN TIED},
    {"qwen2.5-3b", "qwen2", SHAPE(151936, 2048, 11008, 36, 16, 32768) KV(2) QWEN TIED},
    {"qwen2.5-7b", "qwen2", SHAPE(152064, 3584, 18944, 28, 28, 131072) KV(4) QWEN},
    {"qwen2.5-14b", "qwen2", SHAPE(152064, 5120, 13824, 48, 40, 131072) KV(8) QWEN ", 'rms_norm_eps': 1e-5"},
    {"qwen2.5-32b", "qwen2", SHAPE(152064, 5120, 27648, 64, 40, 131072) KV(8) QWEN ", 'rms_norm_eps': 1e-5"},
    {"qwen2.5-72b", "qwen2", SHAPE(152064, 8192, 29568, 80, 64, 131072) KV(8) QWEN ", 'rms_norm_eps': 1e-5"},

    {"qwen3-0.6b", "qwen3", SHAPE(151936, 1024, 3072, 28, 16, 32768) QWEN3 TIED},
    {"qwen3-1.7b", "qwen3", SHAPE(151936, 2048, 6144, 28, 16, 32768) QWEN3 TIED},
    {"qwen3-4b", "qwen3", SHAPE(151936, 2560, 9728, 36, 32, 32768) QWEN3 TIED},
    {"qwen3-8b", "qwen3", SHAPE(151936, 4096, 12288, 36, 32, 32768) QWEN3},
    {"qwen3-14b", "qwen3", SHAPE(151936, 5120, 17408, 40, 40, 32768) QWEN3},
    {"qwen3-32b", "qwen3", SHAPE(151936, 5120, 25600, 64, 64, 32768) QWEN3},
    {"qwen3-30b-a3b", "qwen3_moe", SHAPE(151936, 2048, 6144, 48, 32, 40960) EXPERTS(8, 128, 768) QWEN3_MOE},
    {"qwen3-235b-a22b", "qwen3_moe", SHAPE(151936, 4096, 12288, 94, 64, 40960) EXPERTS(8, 128, 1536) QWEN3_MOE},

    {"qwen3.5-0.8b", "qwen3_5_text", QWEN35(1024, 24, 8, 2, 16) WIDE(3584) TIED},
    {"qwen3.5-2b", "qwen3_5_text", QWEN35(2048, 24, 8, 2, 16) WIDE(6144) TIED},
    {"qwen3.5-4b", "qwen3_5_text", QWEN35(2560, 32, 16, 4, 32) WIDE(9216) TIED},
    {"qwen3.5-9b", "qwen3_5_text", QWEN35(4096, 32, 16, 4, 32) WIDE(12288)},
    {"qwen3.5-27b", "qwen3_5_text", QWEN35(5120, 64, 24, 4, 48) WIDE(17408)},
    {"qwen3.5-35b-a3b", "qwen3_5_moe_text", QWEN35(2048, 40, 16, 2, 32) EXPERTS(8, 256, 512) SHARED(512)},
    {"qwen3.5-122b-a10b", "qwen3_5_moe_text", QWEN35(3072, 48, 32, 2, 64) EXPERTS(8, 256, 1024) SHARED(1024)},
    {"qwen3.5-397b-a17b", "qwen3_5_moe_text", QWEN35(4096, 60, 32, 2, 64) EXPERTS(10, 512, 1024) SHARED(1024)},
    {"qwen3.6-27b", "qwen3_5_text", QWEN35(5120, 64, 24, 4, 48) WIDE(17408)},
    {"qwen3.6-35b-a3b", "qwen3_5_moe_text", QWEN35(2048, 40, 16, 2, 32) EXPERTS(8, 256, 512) SHARED(512)},

    {"gemma2-2b", "gemma2", SHAPE(256000, 2304, 9216, 26, 8, 8192) KV(4) GEMMA(256, 256)},
    {"gemma2-9b", "gemma2", SHAPE(256000, 3584, 14336, 42, 16, 8192) KV(8) GEMMA(256, 256)},
    {"gemma2-27b", "gemma2", SHAPE(256000, 4608, 36864, 46, 32, 8192) KV(16) GEMMA(128, 144)},
    {"gemma3-270m", "gemma3_text", SHAPE(262144, 640, 2048, 18, 4, 32768) KV(1) GEMMA(256, 256) WINDOW(512)},
    {"gemma3-1b", "gemma3_text", SHAPE(262144, 1152, 6912, 26, 4, 32768) KV(1) GEMMA(256, 256) WINDOW(512)},
    {"gemma3-4b", "gemma3_text", SHAPE(262208, 2560, 10240, 34, 8, 131072) KV(4) GEMMA(256, 256) GEMMA3_LONG},
    {"gemma3-12b", "gemma3_text", SHAPE(262208, 3840, 15360, 48, 16, 131072) KV(8) GEMMA(256, 256) GEMMA3_LONG},
    {"gemma3-27b", "gemma3_text", SHAPE(262208, 5376, 21504, 62, 32, 131072) KV(16) GEMMA(128, 168) GEMMA3_LONG},
    {"gemma4-e2b", "gemma4_text", SHAPE(262144, 1536, 6144, 35, 8, 131072) KV(1) GEMMA4_EDGE(20) GEMMA4_E2B_LAYERS ", 'use_double_wide_mlp': true"},
    {"gemma4-e4b", "gemma4_text", SHAPE(262144, 2560, 10240, 42, 8, 131072) KV(2) GEMMA4_EDGE(18)},
    {"gemma4-12b", "gemma4_unified_text", SHAPE(262144, 3840, 15360, 48, 16, 262144) KV(8) GEMMA4_LARGE(1)},
    {"gemma4-26b-a4b", "gemma4_text", SHAPE(262144, 2816, 2112, 30, 16, 262144) KV(8) GEMMA4_LARGE(2) NO_LAYER_INPUT GEMMA4_EXPERTS},
    {"gemma4-31b", "gemma4_text", SHAPE(262144, 5376, 21504, 60, 32, 262144) KV(16) GEMMA4_LARGE(4) NO_LAYER_INPUT},

    {"phi-3-mini", "phi3", SHAPE(32064, 3072, 8192, 32, 32, 4096) WINDOW(2047) ENDS(1, 32000)},
    {"phi-4-mini", "phi3", SHAPE(200064, 3072, 8192, 32, 24, 131072) KV(8) PHI4_MINI_ROPE TIED ENDS(199999, 199999)},
    {"phi-4", "phi3", SHAPE(100352, 5120, 17920, 40, 40, 16384) KV(10) THETA(250000) ENDS(100257, 100265)},

    {"olmo2-7b", "olmo2", SHAPE(100352, 4096, 11008, 32, 32, 4096) OLMO2},
    {"olmo2-13b", "olmo2", SHAPE(100352, 5120, 13824, 40, 40, 4096) OLMO2},
    {"olmo3-7b", "olmo3", SHAPE(100278, 4096, 11008, 32, 32, 65536) OLMO3},
    {"olmo3-32b", "olmo3", SHAPE(100278, 5120, 27648, 64, 40, 65536) KV(8) OLMO3},
    {"olmoe-1b-7b", "olmoe", SHAPE(50304, 2048, 1024, 16, 16, 4096) CHOOSE(8, 64) ENDS(null, 50279)},

    {"smollm3-3b", "smollm3", SHAPE(128256, 2048, 11008, 36, 16, 65536) KV(4) THETA(5000000) ENDS(null, 128001)},
    {"granite3.3-2b", "granite", SHAPE(49159, 2048, 8192, 40, 32, 131072) GRANITE(0.015625, 8)},
    {"granite3.3-8b", "granite", SHAPE(49159, 4096, 12800, 40, 32, 131072) GRANITE(0.0078125, 16)},

    {"deepseek-v3", "deepseek_v3", SHAPE(129280, 7168, 18432, 61, 128, 163840) DEEPSEEK_V3},
    {"moonlight-16b-a3b", "deepseek_v3", SHAPE(163840, 2048, 11264, 27, 16, 8192) KV(16) MOONLIGHT},

    {"gpt-oss-20b", "gpt_oss", SHAPE(201088, 2880, 2880, 24, 64, 131072) GPT_OSS(32)},
    {"gpt-oss-120b", "gpt_oss", SHAPE(201088, 2880, 2880, 36, 64, 131072) GPT_OSS(128)},

    {"gpt2-124m", "gpt2", GPT2(768, 12, 12)},
    {"gpt2-355m", "gpt2", GPT2(1024, 24, 16)},
    {"gpt2-774m", "gpt2", GPT2(1280, 36, 20)},
    {"gpt2-1.5b", "gpt2", GPT2(1600, 48, 25)},

    {"pythia-70m", "gpt_neox", SHAPE(50304, 512, 2048, 6, 8, 2048) PYTHIA},
    {"pythia-160m", "gpt_neox", SHAPE(50304, 768, 3072, 12, 12, 2048) PYTHIA},
    {"pythia-410m", "gpt_neox", SHAPE(50304, 1024, 4096, 24, 16, 2048) PYTHIA},
    {"pythia-1b", "gpt_neox", SHAPE(50304, 2048, 8192, 16, 8, 2048) PYTHIA},
    {"pythia-1.4b", "gpt_neox", SHAPE(50304, 2048, 8192, 24, 16, 2048) PYTHIA},
    {"pythia-2.8b", "gpt_neox", SHAPE(50304, 2560, 10240, 32, 32, 2048) PYTHIA},
    {"pythia-6.9b", "gpt_neox", SHAPE(50432, 4096, 16384, 32, 32, 2048) PYTHIA},
    {"pythia-12b", "gpt_neox", SHAPE(50688, 5120, 20480, 36, 40, 2048) PYTHIA},
    {"gpt-neox-20b", "gpt_neox", SHAPE(50432, 6144, 24576, 44, 64, 2048) PYTHIA ", 'hidden_act': 'gelu_fast'"},

    {"bert-base", "bert", SHAPE(30522, 768, 3072, 12, 12, 512)},
    {"bert-large", "bert", SHAPE(30522, 1024, 4096, 24, 16, 512)},
};
// clang-format on

json_t *model_preset(const char *name) {
    for (int i = 0; i < COUNT_OF(presets); i++) {
        if (strcmp(presets[i].name, name) != 0)
            continue;
        Path text = path_format("{'model_type': '%s', %s}", presets[i].family, presets[i].body);
        for (char *at = text.text; (at = strchr(at, '\''));)
            *at = '"';
        json_t *json = json_loads(text.text, JSON_REJECT_DUPLICATES, NULL);
        assert(json);
        /* A family's default would stop some other token of the user's tokenizer from training. */
        const Family *family;
        if (family_of(json, &family) == OK && family->padding.has_default)
            json_object_set_new(json, "pad_token_id", json_null());
        return json;
    }
    return NULL;
}

static const char *next_alphanumeric(const char *text) {
    while (*text && !isalnum((unsigned char)*text))
        text++;
    return text;
}

static bool starts_like(const char *name, const char *start) {
    for (; *(start = next_alphanumeric(start)); start++, name++)
        if (*(name = next_alphanumeric(name)) != tolower((unsigned char)*start))
            return false;
    return true;
}

Path model_presets_like(const char *start) {
    Path names = {""};
    for (int i = 0; i < COUNT_OF(presets); i++)
        if (starts_like(presets[i].name, start))
            names = path_format("%s%s%s", names.text, names.text[0] ? ", " : "", presets[i].name);
    return names;
}

Path model_preset_names(void) {
    return model_presets_like("");
}
