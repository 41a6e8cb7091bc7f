#include "models/config/presets.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"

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

/* Each body is that of a config.json, with ' for ". */
static const struct {
    const char *name, *family, *body;
} presets[] = {
    {"tiny", "llama", SHAPE(257, 128, 384, 4, 4, 2048) KV(2) ENDS(null, 256)},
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
        return json;
    }
    return NULL;
}

Path model_preset_names(void) {
    Path names = {""};
    for (int i = 0; i < COUNT_OF(presets); i++)
        names = path_format("%s%s%s", names.text, i ? ", " : "", presets[i].name);
    return names;
}
