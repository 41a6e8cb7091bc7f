/* A table of meshes as text. A column of a setting that no row uses is left out. */
#pragma once

#include "base/log.h"
#include "engine/plan/mesh_table.h"

void mesh_columns_print(const MeshTable *table);
/* A step or a part of one, to three digits. */
Figure figure_step(double seconds);
