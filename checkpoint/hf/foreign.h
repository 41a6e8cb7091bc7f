/* Weights in forms that are not read, known by their files' names, so that a refusal can give the
 * remedy. Both return OK if they recognise nothing. */
#pragma once

#include "base/error.h"

Status foreign_check_file(const char *path);
/* For a folder in which no weights were found. */
Status foreign_check_folder(const char *folder);
