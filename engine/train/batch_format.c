#include "engine/train/batch_format.h"

#include <string.h>

/* The CPU runs any length at once, so its rows only fill a vector. On a GPU each length has
 * matmuls to tune, plans and graphs of its own, so there are few, each of whole tiles. */
enum { CPU_GRANULE = 16, GPU_GRANULE = 64, GPU_LENGTHS = 16 };

BatchFormat trainer_batch_format(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    BatchFormat format = {.samples = strategy->micro_batch, .documents = config->documents};
    if (!format.documents)
        return format;
    int64_t least = context_runs_safe_tokens((int)strategy->context, (int)strategy->tensor);
    int64_t most = format.samples * format.documents * config->seq_len;
    format.granule = strcmp(config->backend->name, "cpu") == 0
                         ? round_up(least, CPU_GRANULE)
                         : round_up(max64(least, divide_up(most, GPU_LENGTHS)), GPU_GRANULE);
    return format;
}
