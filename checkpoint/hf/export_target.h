/* What lies where an export is to go, and what becomes of it.
 *
 * A file is deleted only if its checksum shows that an export of the same line of training wrote
 * it, at no later step. Any other export is set aside. What the user has added stays, and so does
 * an edit of a file whose own content has not changed. `files` are inventories, as in stamp.h.
 */
#pragma once

#include "checkpoint/hf/export_request.h"
#include "checkpoint/hf/export_writer.h"

/* Refuses a target that holds anything but an export, unless it is one of `made`, which is a run's
 * list as in ExportClaim, or NULL. */
Status export_target_check(const char *target, const json_t *made);
/* Whether the target has all of `files`, with the weights unchanged. It reads them. */
bool export_target_holds(const char *target, const json_t *files);
/* Whether there is an export, and no draft of another. It reads no weights. */
bool export_target_is_settled(const char *target);
/* The `checkpoints` of the run that wrote it; empty if that is not known. */
Path export_target_owner(const char *target);

/* Puts the writer's finished files in place. */
Status export_target_publish(const ExportedModel *model, const ExportRequest *request,
                             ExportWriter *writer);
/* Sets the export of `files` aside, and finishes or removes any draft. With `keep_folder`, a folder
 * stays, with what the user has added. `files` is NULL where they are not known. */
Status export_target_set_aside(const char *target, const json_t *files, bool keep_folder);
