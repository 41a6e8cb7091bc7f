/* The layouts that a request leaves open: its meshes, and on each the micro-batches and the
 * settings that trade time for memory. */
#pragma once

#include "engine/plan/plan.h"
#include "engine/plan/valid_meshes.h"

/* Each has its fastest settings and its smallest micro-batch. The caller frees the items. */
Meshes candidates_meshes(const PlanRequest *request);

/* Moves on to the next larger micro-batch that is worth trying, if there is one. */
bool candidates_enlarge(const PlanRequest *request, TrainerConfig *config);

typedef enum {
    SETTING_RECOMPUTE,
    SETTING_RESHARD,
    SETTING_FROZEN,
    SETTING_OFFLOAD_ACTIVATIONS,
    SETTING_OFFLOAD_OPTIMIZER,
    SETTING_COUNT,
} Setting;

/* Moves one setting to its next value, if that is open and there is one. The step then takes less
 * device memory, and no less time unless activations are offloaded. */
bool candidates_economise(const PlanRequest *request, Setting setting, TrainerConfig *config);
