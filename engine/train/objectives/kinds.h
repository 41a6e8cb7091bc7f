/* The objectives that --objective names, in its order. */
#pragma once

typedef enum { OBJECTIVE_NEXT_TOKEN, OBJECTIVE_MASKED_LM, OBJECTIVE_PREFERENCE } ObjectiveKind;

#define OBJECTIVE_NAMES "next-token|masked-lm|preference"

/* The documents in each of its samples; 0 where those are rows. */
static inline int objective_documents(ObjectiveKind kind) {
    return kind == OBJECTIVE_PREFERENCE ? 2 : kind == OBJECTIVE_MASKED_LM;
}
