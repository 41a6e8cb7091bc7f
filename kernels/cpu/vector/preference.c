#include "kernels/cpu/vector/declarations.h"

void VARIANT(document_scores)(const DocumentScores *op) {
    for (int64_t document = 0; document < op->documents.count; document++) {
        const int64_t end = document_run_start(&op->documents, document + 1);
        DocumentScore score = {0};
        for (int64_t t = document_run_start(&op->documents, document); t < end; t++) {
            score.nll += op->nll[t];
            score.targets += op->targets[t] != TARGET_MASKED;
        }
        op->scores[document] = score;
    }
}

void VARIANT(preference_loss)(const PreferenceLoss *op) {
    preference_loss_run(op, 0, 1);
}
