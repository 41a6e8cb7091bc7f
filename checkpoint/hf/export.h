/* A model as a Hugging Face folder or an archive of one, streamed a chunk at a time on the calling
 * thread: config.json, the tokenizer's files, and safetensors with an index if there are several.
 */
#pragma once

#include "checkpoint/hf/export_request.h"
#include "checkpoint/hf/export_writer.h"

/* The target changes only once the whole export is on the disk. */
Status export_model(const ExportedModel *model, const ExportRequest *request);

/* The same for other contents. Their first file must be config.json or an adapter's weights, which
 * is where export_target_check() looks in an archive. */
typedef Status (*ExportContents)(const ExportedModel *model, const ExportRequest *request,
                                 ExportWriter *writer);
Status export_files(ExportContents write, const ExportedModel *model, const ExportRequest *request);
Status export_tokenizer(const ExportedModel *model, ExportWriter *writer);

/* What an export allocates, beyond one thread's reading of a checkpoint. */
int64_t export_bytes(void);
/* A bound on the size of its largest file, or of an archive. */
int64_t export_max_bytes(const TensorTable *table);
