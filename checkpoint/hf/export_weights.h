/* The safetensors files of an export. */
#pragma once

#include "checkpoint/hf/export_request.h"
#include "checkpoint/hf/export_writer.h"

/* The values that are held at once. A transposed matrix is read once for each stripe of this many,
 * so a larger one saves time. */
enum { EXPORT_STRIPE = 4 * STATE_CHUNK, EXPORT_CHUNK = STATE_CHUNK / 4 };

Status export_weights(const ExportedModel *model, const ExportRequest *request,
                      ExportWriter *output);
/* All in one file of that name, which says that Tessera wrote it. */
Status export_weights_signed(const ExportedModel *model, const ExportRequest *request,
                             const char *name, ExportWriter *output);
