#include "engine/train/batch_format.h"

#include <string.h>

/* For each length oneDNN compiles kernels, and a GPU has matmuls to tune and graphs to capture. The
 * padding that fewer lengths cost is on average 2% of a long row on the CPU, and 4% on a GPU. */
static const BatchFormat ON_THE_CPU = {.granule = 16, .lengths_an_octave = 16},
                         ON_A_GPU = {.granule = 64, .lengths_an_octave = 8};

BatchFormat trainer_batch_format(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    if (!config->documents)
        return (BatchFormat){.samples = strategy->micro_batch};
    BatchFormat format = strcmp(config->backend->name, "cpu") == 0 ? ON_THE_CPU : ON_A_GPU;
    format.samples = strategy->micro_batch;
    format.documents = config->documents;
    format.granule = round_up(
        context_runs_safe_tokens((int)strategy->context, (int)strategy->tensor), format.granule);
    return format;
}
