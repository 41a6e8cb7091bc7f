/* One TensorBoard run: a folder with a file of events for each launch.
 *
 * Each file opens with a start record, on which TensorBoard forgets what earlier files hold from
 * that point of the axis on. That is how a step shows once although a killed launch wrote it too.
 * The record covers all of a run's tags, so a second axis needs a folder of its own.
 */
#pragma once

#include "engine/telemetry/journal.h"

typedef struct {
    char tag[112];
    float value;
} Scalar;

/* `start` is the first point of the axis that this launch replaces. */
Status tensorboard_open(Journal *events, const char *folder, int64_t start);
void tensorboard_add_scalars(Journal *events, int64_t at, const Scalar *scalars, int count);
void tensorboard_add_text(Journal *events, int64_t at, const char *tag, const char *markdown);
