/* Which tokenizer a run's checkpoints carry: that of the weights, or else that of the data. */
#include "engine/run/run.h"
#include "engine/run/tokenizer_check.h"
#include "shard/cluster/agreement.h"

Status run_carry_tokenizer(Run *run, Failure *damage) {
    bool first = run->job.self->rank == 0;
    saved_tokenizer_free(&run->tokenizer);
    Status status = first && run->resumed
                        ? saved_tokenizer_from_checkpoint(&run->checkpoint, &run->tokenizer)
                        : OK;
    if (status != OK && status != ERROR_INPUT)
        return status;
    TRY(agree_on_outcome(run->job.control, "the tokenizer", status, damage));
    if (!first || damage->status != OK)
        return OK;
    if (!run->resumed)
        TRY(saved_tokenizer_from_source(&run->source, &run->tokenizer));
    if (!run->tokenizer.source_config) /* a checkpoint need not have it */
        run->tokenizer.source_config = json_deep_copy(run->source.file_config);
    TRY(pairing_settle(run->given, &run->inputs, true, &run->tokenizer));
    for (int i = 0; i < run->evaluator.count; i++)
        TRY(pairing_settle(run->given, &run->evaluator.sets[i].inputs, false, &run->tokenizer));
    pairing_warn_of_class(&run->source.config, &run->tokenizer);
    return OK;
}
