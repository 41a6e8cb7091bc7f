#include "engine/telemetry/display.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

enum { MIN_BAR = 8, MAX_BAR = 30 };
static const double BAR_SECONDS = 0.2, LINE_SECONDS = 5;

typedef struct {
    char text[96];
} Speed;

static Speed speed_of(double tokens, double flops, double seconds, const RunFacts *facts) {
    Speed speed;
    int length = snprintf(speed.text, sizeof speed.text, "%.0f tokens/s  %s", tokens / seconds,
                          figure_flops(flops / seconds).text);
    if (facts->peak_flops > 0 && length < (int)sizeof speed.text)
        snprintf(speed.text + length, sizeof speed.text - (size_t)length, "  MFU %.1f%%",
                 100 * flops / seconds / facts->ranks / facts->peak_flops);
    return speed;
}

/* The first step pays for warming up, so the second starts the means again. */
static void follow(Display *display, const StepReport *report) {
    Tally step = {0};
    tally_add(&step, report);
    tally_add(&display->launch, report);
    tally_add(&display->interval, report);
    double weight = display->launch.steps <= 2 ? 1 : 0.1;
    display->typical_seconds += (step.seconds - display->typical_seconds) * weight;
    display->typical_tokens += (step.tokens - display->typical_tokens) * weight;
    display->typical_flops += (step.flops - display->typical_flops) * weight;
    display->last_loss = report->state.loss;
    if (display->launch.steps == 1)
        display->first_loss = report->state.loss;
}

static Figure time_left(const Display *display, const StepReport *report, const RunFacts *facts) {
    return figure_seconds((double)(facts->steps - report->step) * display->typical_seconds);
}

static void show_line(const Display *display, const StepReport *report, const RunFacts *facts) {
    const Tally *sums = &display->interval;
    double trained = sums->trained_steps > 0 ? (double)sums->trained_steps : NAN;
    LossTerms means = report->terms;
    for (int i = 0; i < means.count; i++)
        means.items[i].value = sums->terms[i] / trained;
    log_info("step %lld/%lld  loss %.4f%s  grad norm %.3g  lr %.2e  epoch %.2f  %s  %s left",
             (long long)report->step, (long long)facts->steps, sums->loss / trained,
             loss_terms_text(&means).text, sums->gradient_norm / trained, report->lr, report->epoch,
             speed_of(sums->tokens, sums->flops, sums->seconds, facts).text,
             time_left(display, report, facts).text);
}

/* The bar takes the room that the figures leave. */
static void show_bar(const Display *display, const StepReport *report, const RunFacts *facts) {
    static const char full[MAX_BAR + 1] = "##############################";
    static const char empty[MAX_BAR + 1] = "..............................";
    long long step = report->step, steps = facts->steps;
    Path count = path_format("step %lld/%lld", step, steps);
    Path figures = path_format(
        "loss %.4f  epoch %.2f  %s left  %s", report->state.loss, report->epoch,
        time_left(display, report, facts).text,
        speed_of(display->typical_tokens, display->typical_flops, display->typical_seconds, facts)
            .text);
    int64_t room = log_terminal_width() - (int64_t)(strlen(count.text) + strlen(figures.text)) - 6;
    int width = (int)max64(MIN_BAR, min64(room, MAX_BAR)), done = (int)(width * step / steps);
    log_progress("%s [%.*s%.*s] %s", count.text, done, full, width - done, empty, figures.text);
}

void display_score(const Score *score, int64_t step) {
    log_info("%s at step %lld: %s  on %s %s", score->key, (long long)step,
             score_text(score, 4).text, figure_count((double)score->tokens).text,
             score_unit(score));
}

static void show_score(Display *display, const Score *score, int64_t step) {
    display_score(score, step);
    int i = 0;
    while (i < display->score_count && strcmp(display->scores[i].key, score->key) != 0)
        i++;
    LastScore *last = i < display->score_count ? &display->scores[i]
                                               : &APPEND(display->scores, display->score_count);
    *last = (LastScore){.loss = score->loss, .accuracy = score->accuracy, .step = step};
    snprintf(last->key, sizeof last->key, "%s", score->key);
}

void display_scores(Display *display, const StepReport *report) {
    for (int i = 0; i < report->score_count; i++)
        show_score(display, &report->scores[i], report->step);
}

bool display_step(Display *display, const StepReport *report, const RunFacts *facts,
                  Tally *interval) {
    bool terminal = log_terminal_width() > 0, by_clock = facts->wanted.log_every == AUTO;
    double now = clock_now();
    follow(display, report);
    bool last = report->step == facts->steps;
    bool due =
        last || (by_clock ? display->launch.steps == 1 || now - display->last_line >= LINE_SECONDS
                          : report->step % facts->wanted.log_every == 0);
    if (due && (!terminal || !by_clock || last))
        show_line(display, report, facts);
    display_scores(display, report);
    if (terminal && !last && (due || now - display->last_bar >= BAR_SECONDS)) {
        display->last_bar = now;
        show_bar(display, report, facts);
    }
    if (due) {
        *interval = display->interval;
        display->interval = (Tally){0};
        display->last_line = now;
    }
    return due;
}

/* With fewer targets than this share of the tokens, the head's savings are worth a word. */
static const double MOST_TOKENS = 0.95;

static void show_planned_rate(const PlannedRate *planned, const Tally *sums) {
    if (planned->tokens_per_second <= 0) {
        log_info("  planned: no estimate, because %s", planned->basis);
        return;
    }
    log_info("  planned: %.0f tokens/s, an estimate from %s", planned->tokens_per_second,
             planned->basis);
    if (planned->all_are_targets && sums->targets < MOST_TOKENS * sums->tokens)
        log_info("    that is with a target for every token; %.0f%% had one, and the head skips "
                 "the rest",
                 100 * sums->targets / sums->tokens);
}

void display_summary(const Display *display, const RunFacts *facts, double initial_loss) {
    const Tally *sums = &display->launch;
    if (sums->steps == 0)
        return;
    log_info("summary: %lld step%s and %s tokens in %s; loss from %.4f to %.4f",
             (long long)sums->steps, sums->steps == 1 ? "" : "s", figure_count(sums->tokens).text,
             figure_seconds(sums->seconds).text, display->first_loss, display->last_loss);
    log_info("  speed: %s", speed_of(sums->tokens, sums->flops, sums->seconds, facts).text);
    show_planned_rate(&facts->planned, sums);
    Path shares = {""};
    for (Cost cost = 0; cost < COST_COUNT; cost++)
        if (cost_applies(cost, facts))
            shares = path_format("%s%s %s %.0f%%", shares.text, cost > 0 ? "," : "",
                                 cost_name(cost), 100 * sums->costs[cost] / sums->seconds);
    log_info("  time:%s", shares.text);
    if (!isnan(initial_loss))
        log_info("  initial_eval_loss: %.4f, before step 1", initial_loss);
    for (int i = 0; i < display->score_count; i++) {
        const LastScore *score = &display->scores[i];
        log_info("  %s: loss %.4f and accuracy %.2f%% after %lld steps", score->key, score->loss,
                 100 * score->accuracy, (long long)score->step);
    }
}

void display_free(Display *display) {
    free(display->scores);
    *display = (Display){0};
}
