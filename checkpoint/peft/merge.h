/* A model with its adapter merged into it: W + scale · B·A, and the adapter's rows in place of
 * their tokens'. */
#pragma once

#include "checkpoint/hf/export_request.h"

/* What a merge holds beyond an export: the adapter of one layer. */
int64_t merge_bytes(const TensorTable *table);

/* As export_model(), for a model with an adapter. */
Status merge_export(const ExportedModel *adapted, const ExportRequest *request);
