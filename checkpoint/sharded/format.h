/* The constants and records of the checkpoint format, which docs/formats.md describes. Records are
 * written as they lie in memory. */
#pragma once

#include "shard/parallel/state.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are little-endian");

#define CHECKPOINT_FORMAT "tessera-checkpoint"
#define MANIFEST_NAME "manifest.json"
#define SHARD_NAME "shard-%05d.zst"
#define CARRIED_NAME "carried.safetensors"
#define STEP_NAME "step-%08lld"
#define FOOTER_MAGIC 0x184D2A54u /* one of zstd's skippable frames */

/* A checkpoint is written as the lowest version that has all that it needs. */
enum { CHECKPOINT_VERSION = 3, FRAME_ELEMENTS = 1 << 20 };

/* A tensor's entry in the manifest names its slots under this key, unless they are these. */
#define SLOTS_KEY "slots"
#define USUAL_SLOTS MASTER_SLOT, "exp_avg", "exp_avg_sq"
/* It says so under this key if the base model holds its values. */
#define STORAGE_KEY "storage"
#define STORAGE_NAMES "own", "base", "nf4"

/* The manifest's keys for a LoRA adapter, and for the model that holds the tensors that it lacks.
 */
#define ADAPTER_KEY "adapter"
#define BASE_KEY "base"
/* For how a compressed run's forward pass used the weights. It is empty until that has begun. */
#define COMPRESSION_KEY "compression"

/* One frame of a shard file. */
typedef struct {
    int64_t tensor; /* its place in the manifest's list */
    int64_t slot;   /* its place in the tensor's list; 0 is the master weights */
    int64_t dtype;  /* 0 for fp32, 1 for bf16, 2 for fp16 */
    Region region;
    int64_t offset, bytes; /* in the file */
    uint64_t checksum;     /* XXH3-64 of those bytes */
} FrameRecord;

_Static_assert(sizeof(FrameRecord) == 96 && DTYPE_F32 == 0 && DTYPE_BF16 == 1 && DTYPE_F16 == 2,
               "the format is fixed");

/* What the manifest says of a shard file. */
typedef struct {
    int64_t bytes, frames;
    uint64_t footer_checksum;
} ShardSummary;
