#include "engine/telemetry/history.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/escape.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/telemetry/lines.h"

enum { COLUMNS = 64, RECENT_STEPS = 50, MARGIN = 10 };

typedef struct {
    double step, loss, seconds;
} Point;

typedef struct {
    Point *points;
    int64_t count;
    char *last, *last_evaluated; /* lines */
} History;

/* Parsing every line of a long run as JSON would take seconds. NaN for null or a missing key. */
static double number_after(const char *line, const char *key) {
    const char *at = strstr(line, key);
    char *end = NULL;
    double value = at ? strtod(at + strlen(key), &end) : NAN;
    return at && end > at + strlen(key) ? value : NAN;
}

static void keep(char **kept, const char *line) {
    free(*kept);
    *kept = memory_format("%s", line);
}

static void note_losses(const char *line, int64_t step, EvalLosses *losses) {
    double loss = number_after(line, "\"eval_loss\": ");
    if (step == 1 && isnan(losses->initial))
        losses->initial = number_after(line, "\"initial_eval_loss\": ");
    if (isfinite(loss) && !(losses->best <= loss)) {
        losses->best = loss;
        losses->best_step = step;
    }
}

static History read_lines(FILE *file, EvalLosses *losses) {
    History history = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, file)) > 0;) {
        Point point = {number_after(line, "{\"step\": "), number_after(line, "\"loss\": "),
                       number_after(line, "\"step_seconds\": ")};
        if (length < 2 || strcmp(line + length - 2, "}\n") != 0 ||
            !(point.step >= 1 && point.step < 1e15))
            continue;
        APPEND(history.points, history.count) = point;
        keep(&history.last, line);
        if ((int64_t)point.step > losses->step)
            note_losses(line, (int64_t)point.step, losses);
        if (strstr(line, "\"eval_") || strstr(line, "\"test_"))
            keep(&history.last_evaluated, line);
    }
    free(line);
    return history;
}

static json_t *curve_of(const History *history) {
    json_t *curve = json_array();
    int64_t columns = min64(COLUMNS, history->count);
    for (int64_t column = 0; column < columns; column++) {
        int64_t end = (column + 1) * history->count / columns;
        double sum = 0, finite = 0;
        for (int64_t i = column * history->count / columns; i < end; i++)
            if (fabs(history->points[i].loss) < 1e100) {
                sum += history->points[i].loss;
                finite++;
            }
        json_array_append_new(curve, json_pack("[I, o?]", (json_int_t)history->points[end - 1].step,
                                               json_real(sum / finite)));
    }
    return curve;
}

static double recent_step_seconds(const History *history) {
    int64_t count = min64(RECENT_STEPS, history->count);
    double sum = 0;
    for (int64_t i = history->count - count; i < history->count; i++)
        sum += history->points[i].seconds;
    return sum / (double)count;
}

json_t *history_read(const char *run, int64_t steps, EvalLosses *losses) {
    FILE *file = fopen(path_join(run, METRICS_FILE).text, "re");
    if (!file)
        return NULL;
    History history = read_lines(file, losses);
    fclose(file);
    if (history.count == 0)
        return NULL;
    double left = (double)steps - history.points[history.count - 1].step;
    json_t *report = json_pack(
        "{s:o?, s:o?, s:o?, s:o}", "last", json_loads(history.last, 0, NULL), "last_evaluated",
        history.last_evaluated ? json_loads(history.last_evaluated, 0, NULL) : NULL, "seconds_left",
        left > 0 ? json_real(left * recent_step_seconds(&history)) : NULL, "curve",
        curve_of(&history));
    free(history.points);
    free(history.last);
    free(history.last_evaluated);
    return report;
}

static double real_of(const json_t *value) {
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static double curve_at(const json_t *curve, int column, size_t part) {
    return real_of(json_array_get(json_array_get(curve, (size_t)column), part));
}

void history_print_curve(const json_t *history, int rows) {
    const json_t *curve = json_object_get(history, "curve");
    int columns = (int)json_array_size(curve);
    double low = INFINITY, high = -INFINITY;
    for (int column = 0; column < columns; column++) {
        low = fmin(low, curve_at(curve, column, 1));
        high = fmax(high, curve_at(curve, column, 1));
    }
    if (columns < 2 || !(low < high))
        return;
    int spacing = COLUMNS / columns, width = (columns - 1) * spacing + 1;
    double row_height = (high - low) / (rows - 1);
    printf("\n%*s\n", MARGIN - 1, "loss");
    for (int row = rows - 1; row >= 0; row--) {
        printf("%*.4f |", MARGIN - 1, low + row * row_height);
        for (int column = 0, printed = 0; column < columns; column++)
            if (round((curve_at(curve, column, 1) - low) / row_height) == row)
                printed += printf("%*s", column * spacing + 1 - printed, "*");
        putchar('\n');
    }
    printf("%*s", MARGIN + 1, "+");
    for (int column = 0; column < width; column++)
        putchar('-');
    printf("\n%*s  %-16.0f%*.0f\n", MARGIN - 1, "step", curve_at(curve, 0, 0), width - 16,
           curve_at(curve, columns - 1, 0));
}

void history_print_scores(const json_t *history) {
    json_t *line = json_present(history, "last_evaluated"), *value;
    const char *key;
    json_object_foreach(line, key, value) {
        if (path_has_suffix(key, "_loss") && strncmp(key, "initial_", strlen("initial_")) != 0)
            print_line("%s %.4f at step %.0f", key, real_of(value),
                       real_of(json_object_get(line, "step")));
    }
}

void history_print_step(const json_t *history) {
    const json_t *last = json_present(history, "last"), *epoch = json_present(last, "epoch"),
                 *left = json_present(history, "seconds_left");
    if (last)
        printf("step %.0f: loss %.4f, %s%s tokens so far, %.0f tokens/s\n",
               real_of(json_object_get(last, "step")), real_of(json_object_get(last, "loss")),
               epoch ? path_format("epoch %.2f, ", real_of(epoch)).text : "",
               figure_count(real_of(json_object_get(last, "tokens"))).text,
               real_of(json_object_get(last, "tokens_per_second")));
    if (left)
        printf("%s of training left\n", figure_seconds(fmax(0, real_of(left))).text);
}
