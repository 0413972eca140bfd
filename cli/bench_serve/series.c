#include "cli/bench_serve/series.h"

#include <math.h>
#include <stdio.h>

#include "cli/table.h"
#include "common/base/clock.h"
#include "common/base/numbers.h"
#include "common/text/json_fields.h"

// A search ends when the least load that missed is within this factor of the greatest that did not.
#define SEARCH_PRECISION 1.05

enum { MAX_SWEEP_RUNS = 64, MAX_SEARCH_STEPS = 8 };

// Marks the report if there is no time for another run.
static bool cut_short(const series_options *options, int64_t start_us, json_t *report) {
    if (options->time_limit_s == 0 || (double)(clock_now_us() - start_us) < options->time_limit_s * 1e6)
        return false;
    fprintf(stderr, "stopped at the --time-limit\n");
    json_object_set_new(report, "cut_short", json_true());
    return true;
}

static status add_run(run_settings *settings, json_t *runs, json_t **run) {
    TRY(bench_run(settings, run));
    json_array_append_new(runs, *run);
    settings->workload.seed++;
    return STATUS_OK;
}

static status read_concurrencies(const char *text, uint32_t values[MAX_SWEEP_RUNS], size_t *count) {
    for (*count = 0; *count < MAX_SWEEP_RUNS;) {
        char *end;
        long value = strtol(text, &end, 10);
        if (value < 1 || value > WORKLOAD_MAX_REQUESTS || (*end && *end != ',')) break;
        values[(*count)++] = (uint32_t)value;
        if (!*end) return STATUS_OK;
        text = end + 1;
    }
    return fail(STATUS_INVALID_ARGUMENT, "--sweep takes up to %d concurrencies from 1 to %d, such as 1,8,64",
                MAX_SWEEP_RUNS, WORKLOAD_MAX_REQUESTS);
}

static status sweep(run_settings settings, const series_options *options, json_t *report) {
    uint32_t values[MAX_SWEEP_RUNS];
    size_t count;
    TRY(read_concurrencies(options->concurrencies, values, &count));
    json_int_t failed = 0;
    int64_t start_us = clock_now_us();
    for (size_t i = 0; i < count; i++) {
        settings.load.concurrency = values[i];
        json_t *run;
        TRY(add_run(&settings, field(report, "runs"), &run));
        json_object_set_new(run, "concurrency", json_integer(values[i]));
        if (!failed) json_object_set(report, "first_failure", field(run, "first_failure"));
        failed += json_integer_value(field(run, "failed"));
        fprintf(stderr, "concurrency %u: %.1f output tokens/s\n", values[i],
                field_number(run, "output_tokens_per_s"));
        json_object_set_new(report, "failed", json_integer(failed));
        TRY(report_save(report, options->save_path));
        if (i + 1 < count && cut_short(options, start_us, report)) break;
    }
    return STATUS_OK;
}

status series_sweep(const run_settings *settings, const series_options *options, json_t **report) {
    *report = json_pack("{s[]}", "runs");
    status code = sweep(*settings, options, *report);
    if (code != STATUS_OK) json_decref(*report);
    return code;
}

// Raises or lowers the load in steps until one run has missed and another has not, and then bisects.
static status search(run_settings settings, const series_options *options, json_t *report) {
    const char *name = settings.workload.trace_path ? "speed" : "rate";
    double *load = settings.workload.trace_path ? &settings.workload.trace_speed : &settings.workload.rate;
    if (*load == 0 || (settings.limits.first_token_ms <= 0 && settings.limits.per_token_ms <= 0))
        return fail(STATUS_INVALID_ARGUMENT,
                    "--find-goodput needs --ttft-limit or --tpot-limit, and a --rate or a timed --trace to "
                    "start from");
    double attained = 0, missed = INFINITY;
    int64_t start_us = clock_now_us();
    for (size_t trials = 1; missed > attained * SEARCH_PRECISION; trials++) {
        if (trials > 1 && cut_short(options, start_us, report)) break;
        json_t *run;
        TRY(add_run(&settings, field(report, "runs"), &run));
        json_object_set_new(run, name, json_real(*load));
        bool is_attained = field_is_true(run, "attained");
        fprintf(stderr, "--%s %.4g, %.1f requests/s: %s\n", name, *load,
                field_number(run, "offered_requests_per_s"), is_attained ? "inside the limits" : "missed");
        *(is_attained ? &attained : &missed) = *load;
        if (is_attained && !field(run, "offered_requests_per_s"))
            return fail(STATUS_INVALID_ARGUMENT,
                        "a run at --%s %g has no rate: its requests arrive together; give more --requests or "
                        "--duration",
                        name, *load);
        json_object_set(report, is_attained ? "sustained_requests_per_s" : "missed_requests_per_s",
                        field(run, "offered_requests_per_s"));
        TRY(report_save(report, options->save_path));
        if (trials > MAX_SEARCH_STEPS && attained == 0)
            return fail(STATUS_FAILED_PRECONDITION, "even at --%s %g, %s", name, *load,
                        field(run, "first_failure") ? field_text(run, "first_failure")
                                                    : "requests miss the limits; raise them");
        if (trials > MAX_SEARCH_STEPS && isinf(missed))
            return fail(STATUS_FAILED_PRECONDITION,
                        "even --%s %g is inside the limits; start higher, or give more --requests", name,
                        *load);
        *load = isinf(missed)  ? attained * options->step
                : attained > 0 ? sqrt(attained * missed)
                               : missed / options->step;
    }
    if (attained > 0) return STATUS_OK;
    return fail(STATUS_DEADLINE_EXCEEDED,
                "each run before the --time-limit missed, the last at --%s %g; start lower", name, missed);
}

status series_find_goodput(const run_settings *settings, const series_options *options, json_t **report) {
    *report = json_pack("{sf s[]}", "attainment_percent", options->attainment_percent, "runs");
    run_settings trial = *settings;
    trial.attainment_percent = options->attainment_percent;
    status code = search(trial, options, *report);
    if (code != STATUS_OK) json_decref(*report);
    return code;
}

void series_print(const json_t *report) {
    bool is_search = field(report, "sustained_requests_per_s");
    const table_column columns[] = {
        {is_search ? "REQUESTS/S" : "STREAMS", ALIGN_RIGHT},
        {"OUTPUT TOK/S", ALIGN_RIGHT},
        {"TOK/S A STREAM", ALIGN_RIGHT},
        {"P50 TTFT", ALIGN_RIGHT},
        {"P99 TTFT", ALIGN_RIGHT},
        {"P99 TPOT", ALIGN_RIGHT},
        {"FAILED", ALIGN_RIGHT},
        {"IN LIMITS", ALIGN_RIGHT},
    };
    table rows = {.columns = columns, .column_count = COUNT_OF(columns)};
    size_t i;
    const json_t *run;
    json_array_foreach(field(report, "runs"), i, run) {
        double per_token_ms = field_number(field(run, "tpot_ms"), "mean");
        table_add(&rows, "%.*f", is_search ? 2 : 0,
                  field_number(run, is_search ? "offered_requests_per_s" : "concurrency"));
        table_add(&rows, "%.1f", field_number(run, "output_tokens_per_s"));
        table_add(&rows, "%.1f", per_token_ms > 0 ? 1000 / per_token_ms : 0);
        table_add(&rows, "%.1f ms", field_number(field(run, "ttft_ms"), "p50"));
        table_add(&rows, "%.1f ms", field_number(field(run, "ttft_ms"), "p99"));
        table_add(&rows, "%.2f ms", field_number(field(run, "tpot_ms"), "p99"));
        table_add(&rows, "%.0f", field_number(run, "failed"));
        if (field(run, "goodput"))
            table_add(&rows, "%.1f%%", 100 * field_number(field(run, "goodput"), "fraction"));
        else
            table_add(&rows, "-");
    }
    table_print_and_free(&rows);
    if (is_search)
        printf("\nGoodput: %.2f requests/s%s, with at least %g%% of them inside the limits.\n",
               field_number(report, "sustained_requests_per_s"), field(report, "cut_short") ? " or more" : "",
               field_number(report, "attainment_percent"));
}
