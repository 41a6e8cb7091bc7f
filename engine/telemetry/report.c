#include "engine/telemetry/report.h"

#include <math.h>

#include "base/memory.h"

static const struct {
    const char *name, *key;
} costs[COST_COUNT] = {[COST_FORWARD] = {"forward", "forward_seconds"},
                       [COST_BACKWARD] = {"backward", "backward_seconds"},
                       [COST_COMMUNICATION] = {"communication", "communication_seconds"},
                       [COST_OPTIMIZER] = {"optimizer", "optimizer_seconds"},
                       [COST_DATA] = {"data", "data_seconds"},
                       [COST_SAVING] = {"saving", "saving_seconds"},
                       [COST_BUBBLE] = {"bubble", "bubble_seconds"}};

const char *cost_name(Cost cost) {
    return costs[cost].name;
}

bool cost_applies(Cost cost, const RunFacts *facts) {
    return cost != COST_BUBBLE || facts->pipelined;
}

static void add(Values *values, Value value) {
    APPEND(values->items, values->count) = value;
}

static void add_real(Values *values, const char *group, const char *name, double number) {
    add(values, (Value){group, name, VALUE_REAL, number, false});
}

static void add_whole(Values *values, const char *group, const char *name, int64_t number) {
    add(values, (Value){group, name, VALUE_WHOLE, (double)number, false});
}

static void add_training(Values *values, const StepReport *report) {
    for (int i = 0; i < report->terms.count; i++)
        add_real(values, "train", report->terms.items[i].name, report->terms.items[i].value);
    add_real(values, "train", "grad_norm", report->state.gradient_norm);
    add_real(values, "train", "lr", report->lr);
    add_whole(values, "train", "samples", report->samples);
    add_whole(values, "train", "tokens", report->tokens);
    if (report->kept_tokens)
        add_whole(values, "train", "kept_tokens", report->kept_tokens);
    add_real(values, "train", "epoch", report->epoch);
    add(values, (Value){"train", "skipped", VALUE_TRUTH, (double)report->state.skip, false});
    add_whole(values, "train", "skipped_steps", report->state.skipped_steps);
    add_whole(values, "train", "spikes", report->state.spikes);
    if (report->state.used_loss_scale > 0)
        add_real(values, "train", "loss_scale", report->state.used_loss_scale);
}

static void add_routing(Values *values, const RoutingReport *routing) {
    if (routing->layer_count == 0)
        return;
    double most = 0;
    add_real(values, "train", "balance_loss", routing->balance_loss);
    for (const LayerLoad *layer = routing->layers; layer < routing->layers + routing->layer_count;
         layer++) {
        add_real(values, "experts", layer->key, layer->load);
        most = fmax(most, layer->load);
    }
    add_real(values, "experts", "expert_load_max", most);
    add_whole(values, "experts", "idle_experts", routing->idle_experts);
}

/* The last three are there in every step of a run that has their ranks. */
static void add_traffic(Values *values, const Traffic *sent) {
    add_whole(values, "traffic", "shard_bytes", sent->bytes[AXIS_SHARD]);
    add_whole(values, "traffic", "replicate_bytes", sent->bytes[AXIS_REPLICATE]);
    add_whole(values, "traffic", "tensor_bytes", sent->bytes[AXIS_TENSOR]);
    if (sent->bytes[AXIS_CONTEXT])
        add_whole(values, "traffic", "context_bytes", sent->bytes[AXIS_CONTEXT]);
    if (sent->bytes[AXIS_PIPELINE])
        add_whole(values, "traffic", "pipeline_bytes", sent->bytes[AXIS_PIPELINE]);
    if (sent->bytes[TRAFFIC_EXPERTS])
        add_whole(values, "traffic", "expert_bytes", sent->bytes[TRAFFIC_EXPERTS]);
}

static void add_costs(Values *values, const StepReport *report, const RunFacts *facts) {
    double rate = report->stats.flops / report->seconds / facts->ranks;
    add_real(values, "speed", "tokens_per_second", (double)report->step_tokens / report->seconds);
    add_real(values, "speed", "tflops_per_rank", rate / 1e12);
    if (facts->peak_flops > 0)
        add_real(values, "speed", "mfu", rate / facts->peak_flops);
    add_real(values, "time", "step_seconds", report->seconds);
    for (int cost = 0; cost < COST_COUNT; cost++)
        if (cost_applies(cost, facts))
            add_real(values, "time", costs[cost].key, report->stats.seconds[cost]);
    add_whole(values, "time", "slowest_rank", report->stats.slowest_rank);
    add_real(values, "time", "lag_seconds", report->stats.lag_seconds);
    add_whole(values, "memory", "device_bytes", facts->device_bytes);
    add_whole(values, "memory", "host_peak_bytes", report->stats.host_peak_bytes);
    add_traffic(values, &report->sent);
}

static void add_statistics(Values *values, const Measures *of, const RunFacts *facts) {
    const char *group = "statistics";
    int64_t wanted = facts->wanted.statistics;
    if (wanted & STATISTICS_PARAMETERS) {
        add_real(values, group, "param_norm", sqrt(of[MEASURED_WEIGHTS].squares));
        add_real(values, group, "param_max", of[MEASURED_WEIGHTS].largest);
    }
    if (wanted & STATISTICS_GRADIENTS)
        add_whole(values, group, "zero_gradients",
                  facts->parameters - (int64_t)of[MEASURED_GRADIENTS].nonzeros);
    if (wanted & STATISTICS_ADAM) {
        add_real(values, group, "adam_m_norm", sqrt(of[MEASURED_EXP_AVG].squares));
        add_real(values, group, "adam_m_max", of[MEASURED_EXP_AVG].largest);
        add_real(values, group, "adam_v_mean",
                 of[MEASURED_EXP_AVG_SQ].magnitudes / (double)facts->adam_parameters);
        add_real(values, group, "adam_v_max", of[MEASURED_EXP_AVG_SQ].largest);
    }
}

static void add_scores(Values *values, const Score *scores, int count) {
    for (int i = 0; i < count; i++) {
        const Score *score = &scores[i];
        const LossTerms *terms = &score->terms;
        add(values, (Value){score->key, "loss", VALUE_REAL, score->loss, true});
        for (int term = 1; term < terms->count; term++)
            add(values, (Value){score->key, terms->items[term].name, VALUE_REAL,
                                terms->items[term].value, true});
        if (!terms->unit)
            add(values,
                (Value){score->key, "perplexity", VALUE_REAL, exp(terms->cross_entropy), true});
        add(values, (Value){score->key, "accuracy", VALUE_REAL, score->accuracy, true});
        add(values,
            (Value){score->key, score_unit(score), VALUE_WHOLE, (double)score->tokens, true});
    }
}

Values score_values(const Score *scores, int count) {
    Values values = {0};
    add_scores(&values, scores, count);
    return values;
}

Path loss_terms_text(const LossTerms *terms) {
    Path text = {""};
    for (int i = 1; i < terms->count; i++)
        text = path_format("%s  %s %.4f", text.text, terms->items[i].name, terms->items[i].value);
    for (char *at = text.text; (at = strchr(at, '_'));)
        *at = ' ';
    return text;
}

const char *score_unit(const Score *score) {
    return score->terms.unit ? score->terms.unit : "tokens";
}

Path score_text(const Score *score, int decimals) {
    Path of_tokens = path_format("  perplexity %.*g  accuracy %.2f%%", decimals,
                                 exp(score->terms.cross_entropy), 100 * score->accuracy);
    return path_format("loss %.*f%s%s", decimals, score->loss, loss_terms_text(&score->terms).text,
                       score->terms.unit ? "" : of_tokens.text);
}

Values report_values(const StepReport *report, const RunFacts *facts) {
    Values values = {0};
    add_training(&values, report);
    add_routing(&values, &report->routing);
    add_scores(&values, report->scores, report->score_count);
    add_costs(&values, report, facts);
    add_statistics(&values, report->stats.measures.of, facts);
    return values;
}

void tally_add(Tally *tally, const StepReport *report) {
    tally->steps++;
    if (!report->state.skip) {
        tally->trained_steps++;
        tally->loss += report->state.loss;
        tally->gradient_norm += report->state.gradient_norm;
        for (int i = 0; i < report->terms.count; i++)
            tally->terms[i] += report->terms.items[i].value;
    }
    tally->tokens += (double)report->step_tokens;
    tally->targets += report->state.targets;
    tally->flops += report->stats.flops;
    tally->seconds += report->seconds;
    for (int cost = 0; cost < COST_COUNT; cost++)
        tally->costs[cost] += report->stats.seconds[cost];
}
