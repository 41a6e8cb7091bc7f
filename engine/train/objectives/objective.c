#include "engine/train/objectives/objective.h"

const Objective *objective_of(ObjectiveKind kind) {
    static const Objective *const objectives[OBJECTIVE_PREFERENCE + 1] = {
        [OBJECTIVE_NEXT_TOKEN] = &next_token_objective,
    };
    return objectives[kind];
}
