#include "cli/bench_serve/report.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/text/json_fields.h"

const option latency_limit_option_table[] = {
    {"ttft-limit", OPTION_NUMBER, offsetof(latency_limits, first_token_ms), "MS", NULL,
     "For goodput: the longest time to first token"},
    {"tpot-limit", OPTION_NUMBER, offsetof(latency_limits, per_token_ms), "MS", NULL,
     "For goodput: the longest mean time per output token"},
    {},
};

static const struct {
    const char *key, *title;
} latencies[] = {
    {"ttft_ms", "Time to first token"},
    {"itl_ms", "Inter-token latency"},
    {"tpot_ms", "Time per output token"},
    {"latency_ms", "Whole request"},
};

static const char *const statistics[] = {"mean", "p50", "p90", "p99", "max"};

static int compare_doubles(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

// Sorts the values. Percentiles are by nearest rank. Null if there are no values.
static json_t *summarize(double *values, size_t count) {
    if (count == 0) return json_null();
    qsort(values, count, sizeof *values, compare_doubles);
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += values[i];
    return json_pack("{sf sf sf sf sf}", "mean", sum / (double)count, "p50",
                     values[DIVIDE_UP(count * 50, 100) - 1], "p90", values[DIVIDE_UP(count * 90, 100) - 1],
                     "p99", values[DIVIDE_UP(count * 99, 100) - 1], "max", values[count - 1]);
}

static double first_token_ms(const load_sample *sample) { return sample->first_token_ms; }

static double last_token_ms(const load_sample *sample) { return sample->last_token_ms; }

static json_t *summarize_samples(const load_record *record, double (*measure)(const load_sample *)) {
    double *values = NEW_ARRAY(double, record->samples.count + 1);
    size_t count = 0;
    for (size_t i = 0; i < record->samples.count; i++) {
        values[count] = measure(&record->samples.items[i]);
        count += !isnan(values[count]);
    }
    json_t *summary = summarize(values, count);
    free(values);
    return summary;
}

static json_t *goodput(const load_record *record, const latency_limits *limits) {
    size_t good = 0;
    for (size_t i = 0; i < record->samples.count; i++)
        good += latency_limits_admit(limits, &record->samples.items[i]);
    return json_pack("{sf sf sf sf}", "ttft_limit_ms", limits->first_token_ms, "tpot_limit_ms",
                     limits->per_token_ms, "requests_per_s", (double)good / record->elapsed_s, "fraction",
                     (double)good / (double)(record->samples.count + record->failed + record->abandoned));
}

json_t *report_create(load_record *record, const workload *requests, const latency_limits *limits) {
    json_int_t input = 0, output = 0, cached = 0;
    for (size_t i = 0; i < record->samples.count; i++) {
        input += record->samples.items[i].input_tokens;
        output += record->samples.items[i].output_tokens;
        cached += record->samples.items[i].cached_tokens;
    }
    double seconds = record->elapsed_s;
    json_t *report =
        json_pack("{sI sI sI sf sI sI sI}", "completed", (json_int_t)record->samples.count, "failed",
                  (json_int_t)record->failed, "skipped", (json_int_t)requests->skipped, "duration_s", seconds,
                  "input_tokens", input, "output_tokens", output, "cached_tokens", cached);
    json_object_set_new(report, "requests_per_s", json_real((double)record->samples.count / seconds));
    json_object_set_new(report, "input_tokens_per_s", json_real((double)input / seconds));
    json_object_set_new(report, "output_tokens_per_s", json_real((double)output / seconds));
    json_object_set_new(report, "ttft_ms", summarize_samples(record, first_token_ms));
    json_object_set_new(report, "itl_ms", summarize(record->gaps_ms.items, record->gaps_ms.count));
    json_object_set_new(report, "tpot_ms", summarize_samples(record, load_sample_per_token_ms));
    json_object_set_new(report, "latency_ms", summarize_samples(record, last_token_ms));
    if (limits->first_token_ms > 0 || limits->per_token_ms > 0)
        json_object_set_new(report, "goodput", goodput(record, limits));
    if (record->failed) json_object_set_new(report, "first_failure", json_string(record->first_failure));
    if (record->abandoned)
        json_object_set_new(report, "abandoned", json_integer((json_int_t)record->abandoned));
    if (record->own_cpu_s > 0)
        json_object_set_new(report, "generator_cores", json_real(record->own_cpu_s / seconds));
    return report;
}

char *report_format(const json_t *report) { return json_dumps(report, JSON_REAL_PRECISION(6)); }

status report_save(const json_t *report, const char *path) {
    if (!path) return STATUS_OK;
    char *line = report_format(report);
    status code = file_replace(path, line, strlen(line));
    free(line);
    return code;
}

static void print_goodput(const json_t *good) {
    printf("Goodput     %.2f requests/s: %.1f%% of requests had", field_number(good, "requests_per_s"),
           100 * field_number(good, "fraction"));
    double first = field_number(good, "ttft_limit_ms"), each = field_number(good, "tpot_limit_ms");
    if (first > 0) printf(" the first token in %g ms%s", first, each > 0 ? " and" : "");
    if (each > 0) printf(" at most %g ms per output token", each);
    printf("\n");
}

void report_print(const json_t *report) {
    printf("Requests    %.0f completed and %.0f failed in %.2f s", field_number(report, "completed"),
           field_number(report, "failed"), field_number(report, "duration_s"));
    if (field_number(report, "skipped") > 0)
        printf("; %.0f skipped as too long for the context", field_number(report, "skipped"));
    printf("\nThroughput  %.1f output tokens/s, %.1f input tokens/s (%.1f%% cached), %.2f requests/s\n",
           field_number(report, "output_tokens_per_s"), field_number(report, "input_tokens_per_s"),
           100 * field_number(report, "cached_tokens") / fmax(field_number(report, "input_tokens"), 1),
           field_number(report, "requests_per_s"));
    if (json_object_get(report, "goodput")) print_goodput(json_object_get(report, "goodput"));
    if (json_object_get(report, "generator_cores"))
        printf("Generator   used %.2f cores\n", field_number(report, "generator_cores"));
    printf("\n%-22s", "ms");
    for (size_t j = 0; j < COUNT_OF(statistics); j++) printf("%11s", statistics[j]);
    for (size_t i = 0; i < COUNT_OF(latencies); i++) {
        const json_t *summary = json_object_get(report, latencies[i].key);
        if (json_is_null(summary)) continue;
        printf("\n%-22s", latencies[i].title);
        for (size_t j = 0; j < COUNT_OF(statistics); j++)
            printf("%11.2f", field_number(summary, statistics[j]));
    }
    printf("\n");
}

typedef struct {
    double tolerance;
    size_t compared, worse;
} comparison;

static void compare_figures(comparison *tally, const json_t *report, const json_t *baseline) {
    static const struct {
        const char *group, *key;  // `group` is NULL at the top level
        bool higher_is_better;
    } compared[] = {
        {NULL, "output_tokens_per_s", true},
        {"goodput", "requests_per_s", true},
        {"ttft_ms", "p50", false},
        {"ttft_ms", "p99", false},
        {"tpot_ms", "p50", false},
        {"itl_ms", "p99", false},
        {NULL, "sustained_requests_per_s", true},
    };
    for (size_t i = 0; i < COUNT_OF(compared); i++) {
        const char *group = compared[i].group, *key = compared[i].key;
        const json_t *now = json_object_get(group ? json_object_get(report, group) : report, key);
        double before = field_number(group ? json_object_get(baseline, group) : baseline, key);
        if (!now || before <= 0) continue;
        double change = json_number_value(now) / before - 1;
        bool is_worse = (compared[i].higher_is_better ? -change : change) > tally->tolerance;
        tally->compared++;
        tally->worse += is_worse;
        fprintf(stderr, "%-8s %-24s %12.2f -> %12.2f %+7.1f%%%s\n", group ? group : "", key, before,
                json_number_value(now), 100 * change, is_worse ? "  worse" : "");
    }
}

status report_compare(const json_t *report, const json_t *baseline, double tolerance) {
    comparison tally = {.tolerance = tolerance};
    compare_figures(&tally, report, baseline);
    size_t i, j;
    const json_t *run, *saved;
    json_array_foreach(field(report, "runs"), i, run) {
        json_array_foreach(field(baseline, "runs"), j, saved) {
            if (!json_equal(field(run, "concurrency"), field(saved, "concurrency"))) continue;
            fprintf(stderr, "At a concurrency of %.0f:\n", field_number(run, "concurrency"));
            compare_figures(&tally, run, saved);
        }
    }
    if (tally.compared == 0)
        return fail(STATUS_INVALID_ARGUMENT,
                    "the baseline has no figure of this run: save it with the same options");
    if (tally.worse == 0) return STATUS_OK;
    return fail(STATUS_FAILED_PRECONDITION, "%zu figures are more than %g%% worse than the baseline's",
                tally.worse, 100 * tolerance);
}
