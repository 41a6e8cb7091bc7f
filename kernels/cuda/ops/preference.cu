/* The loss on pairs of preferences. */
#include "kernels/cuda/common/threads.cuh"

/* A block takes a document. */
static __global__ void __launch_bounds__(MAX_BLOCK) document_scores(DocumentScores op) {
    const int64_t start = document_run_start(&op.documents, blockIdx.x);
    const int64_t end = document_run_start(&op.documents, blockIdx.x + 1);
    double nll = 0, targets = 0;
    for (int64_t token = start + threadIdx.x; token < end; token += blockDim.x) {
        nll += op.nll[token];
        targets += op.targets[token] != TARGET_MASKED;
    }
    nll = block_sum(nll);
    targets = block_sum(targets);
    if (threadIdx.x == 0)
        op.scores[blockIdx.x] = DocumentScore{nll, targets};
}

extern "C" void launch_document_scores(cudaStream_t stream, const DocumentScores *op) {
    LAUNCH(document_scores, grid_for(op->documents.count),
           block_for(op->documents.tokens, FLAT_BLOCK), 0, stream, *op);
}

static __global__ void preference_loss(PreferenceLoss op) {
    preference_loss_run(&op, threadIdx.x, blockDim.x);
}

extern "C" void launch_preference_loss(cudaStream_t stream, const PreferenceLoss *op) {
    LAUNCH(preference_loss, 1, block_for(op->documents.tokens, FLAT_BLOCK), 0, stream, *op);
}
