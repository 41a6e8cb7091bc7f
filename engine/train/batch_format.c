#include "engine/train/batch_format.h"

#include <string.h>

/* For each length oneDNN compiles kernels, and a GPU has matmuls to tune and graphs to capture. The
 * padding that fewer lengths cost is on average 2% of a long row on the CPU, and 4% on a GPU. */
static const BatchFormat ON_THE_CPU = {.granule = 16, .lengths_an_octave = 16},
                         ON_A_GPU = {.granule = 64, .lengths_an_octave = 8};

/* As a run keeps more tokens, its shorter rows take at most so many lengths. On a GPU each is a
 * pause, for cuDNN's plans and for tuning. */
enum { KEPT_LENGTHS_ON_THE_CPU = 64, KEPT_LENGTHS_ON_A_GPU = 16, LEAST_KEPT_GRANULE = 8 };

static bool is_on_the_cpu(const TrainerConfig *config) {
    return strcmp(config->backend->name, "cpu") == 0;
}

static int64_t safe_tokens(const TrainerConfig *config) {
    return context_runs_safe_tokens((int)config->strategy.context, (int)config->strategy.tensor);
}

BatchFormat trainer_batch_format(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    if (!config->documents)
        return (BatchFormat){.samples = strategy->micro_batch};
    BatchFormat format = is_on_the_cpu(config) ? ON_THE_CPU : ON_A_GPU;
    format.samples = strategy->micro_batch;
    format.documents = config->documents;
    format.granule = round_up(safe_tokens(config), format.granule);
    return format;
}

int64_t trainer_kept_granule(const TrainerConfig *config) {
    int64_t lengths = is_on_the_cpu(config) ? KEPT_LENGTHS_ON_THE_CPU : KEPT_LENGTHS_ON_A_GPU;
    return round_up(max64(divide_up(config->seq_len, lengths), safe_tokens(config)),
                    LEAST_KEPT_GRANULE);
}
