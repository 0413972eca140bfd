// `baton bench serve`: the load generator.
#include <stdio.h>
#include <time.h>

#include "cli/bench_serve/series.h"
#include "cli/commands.h"
#include "common/base/buffer.h"
#include "common/base/clock.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/text/json_fields.h"

enum { MAX_CONNECTIONS = 1024, BASELINE_LIMIT_BYTES = 1 << 20 };

typedef struct {
    run_settings run;
    series_options series;
    const char *baseline_path;
    double temperature, tolerance_percent;
    int64_t seed;
    bool find_goodput, as_json;
} bench_settings;

#define FIELD(name) offsetof(bench_settings, name)

static const option bench_option_table[] = {
    {"concurrency", OPTION_COUNT, FIELD(run.load.concurrency), "N", NULL,
     "Requests in flight; by default 1, or no limit with --rate or --trace"},
    {"sweep", OPTION_TEXT, FIELD(series.concurrencies), "N,N,...", NULL,
     "Run once at each of these concurrencies"},
    {"find-goodput", OPTION_FLAG, FIELD(find_goodput), NULL, NULL,
     "Search from --speed or --rate for the highest that keeps requests inside the limits"},
    {"attainment", OPTION_NUMBER, FIELD(series.attainment_percent), "PERCENT", "99",
     "With --find-goodput: the share of requests that must be inside them"},
    {"search-step", OPTION_NUMBER, FIELD(series.step), "FACTOR", "2",
     "With --find-goodput: how far to move until one run has missed and another has not"},
    {"time-limit", OPTION_NUMBER, FIELD(series.time_limit_s), "SECONDS", NULL,
     "With --sweep or --find-goodput: start no run after this long"},
    {"duration", OPTION_NUMBER, FIELD(run.load.duration_s), "SECONDS", NULL,
     "Start no request after this long"},
    {"temperature", OPTION_NUMBER, FIELD(temperature), "T", "1",
     "At 0, answers to random prompts loop, which flatters speculation"},
    {"seed", OPTION_INTEGER, FIELD(seed), "S", NULL,
     "Fixes the prompts; by default each run has new ones, which no cache holds"},
    {"url", OPTION_TEXT, FIELD(run.target.url), "URL", NULL,
     "Load this OpenAI-compatible server, such as http://127.0.0.1:8000, in place of --router"},
    {"served-model-name", OPTION_TEXT, FIELD(run.target.model_name), "NAME", NULL,
     "With --url: the model to ask for"},
    {"vocabulary", OPTION_COUNT, FIELD(run.workload.vocabulary), "N", "32000",
     "With --url: prompts use the ids below this"},
    {"max-context", OPTION_COUNT, FIELD(run.workload.max_context), "N", NULL,
     "With --url: skip the trace's requests that are longer"},
    {"connections", OPTION_COUNT, FIELD(run.target.connections), "N", "4",
     "gRPC connections to spread the streams over"},
    {"timeout", OPTION_NUMBER, FIELD(run.target.timeout_s), "SECONDS", "600",
     "Fail a request that takes longer, or with --url is silent for longer"},
    {"no-warm-up", OPTION_FLAG, FIELD(run.skip_warm_up), NULL, NULL,
     "Leave out the untimed requests that open the connections"},
    {"json", OPTION_FLAG, FIELD(as_json), NULL, NULL, "Print one line of JSON in place of the table"},
    {"save", OPTION_TEXT, FIELD(series.save_path), "FILE", NULL,
     "Write that JSON to a file, after each run of a sweep or search too"},
    {"baseline", OPTION_TEXT, FIELD(baseline_path), "FILE", NULL,
     "Compare with the --json output of an earlier run, and fail if this one is worse"},
    {"tolerance", OPTION_NUMBER, FIELD(tolerance_percent), "PERCENT", "10",
     "How much worse than the baseline a figure may be"},
    {},
};

static status check_settings(const bench_settings *self) {
    const workload_options *shape = &self->run.workload;
    const option_range ranges[] = {
        {"concurrency", self->run.load.concurrency, 0, WORKLOAD_MAX_REQUESTS},
        {"duration", self->run.load.duration_s, 0, 1e6},
        {"temperature", self->temperature, 0, 2},
        {"vocabulary", shape->vocabulary, 1, INT32_MAX},
        {"connections", self->run.target.connections, 1, MAX_CONNECTIONS},
        {"timeout", self->run.target.timeout_s, 1e-3, 1e6},
        {"attainment", self->series.attainment_percent, 50, 100},
        {"search-step", self->series.step, 1.05, 100},
        {"time-limit", self->series.time_limit_s, 0, 1e6},
        {"ttft-limit", self->run.limits.first_token_ms, 0, 1e9},
        {"tpot-limit", self->run.limits.per_token_ms, 0, 1e9},
        {"tolerance", self->tolerance_percent, 0, 1e9},
    };
    TRY(options_check_ranges(ranges, COUNT_OF(ranges)));
    const client_credentials *credentials = &self->run.target.client.credentials;
    if (self->run.target.url && (credentials->tls || credentials->tls_ca_file))
        return fail(STATUS_INVALID_ARGUMENT,
                    "--url sends plain HTTP, the API key included; use --router for TLS");
    if (self->series.concurrencies && (self->find_goodput || self->run.load.concurrency))
        return fail(STATUS_INVALID_ARGUMENT,
                    "--sweep sets the concurrency: leave out --concurrency and --find-goodput");
    TRY(workload_check(shape));
    return self->series.save_path ? file_check_replaceable(self->series.save_path) : STATUS_OK;
}

static status take_model_limits(void *context, const ProtobufCMessage *response) {
    workload_options *shape = context;
    shape->vocabulary = ((const Baton__V1__Model *)response)->vocabulary_size;
    shape->max_context = ((const Baton__V1__Model *)response)->max_context;
    return STATUS_OK;
}

// Releases the report.
static status publish(const bench_settings *self, json_t *report, const json_t *baseline) {
    if (self->as_json) {
        char *line = report_format(report);
        puts(line);
        free(line);
    } else {
        (field(report, "runs") ? series_print : report_print)(report);
    }
    fflush(stdout);
    status code = report_save(report, self->series.save_path);
    if (code == STATUS_OK && baseline) code = report_compare(report, baseline, self->tolerance_percent / 100);
    if (field_number(report, "failed") > 0)
        code = fail(STATUS_UNAVAILABLE, "%.0f requests failed, the first with: %s",
                    field_number(report, "failed"), field_text(report, "first_failure"));
    json_decref(report);
    return code;
}

static status measure(const bench_settings *self, json_t **report) {
    if (self->series.concurrencies) return series_sweep(&self->run, &self->series, report);
    if (self->find_goodput) return series_find_goodput(&self->run, &self->series, report);
    return bench_run(&self->run, report);
}

static status read_baseline(const char *path, json_t **out) {
    buffer text = {};
    status code = buffer_read_text_file(&text, path, BASELINE_LIMIT_BYTES);
    if (code == STATUS_OK) *out = json_loadb(text.bytes, text.length, 0, NULL);
    if (code == STATUS_OK && !field(*out, "output_tokens_per_s") && !field(*out, "runs"))
        code = fail(STATUS_INVALID_ARGUMENT, "%s is not the output of `baton bench serve --json`", path);
    buffer_free(&text);
    return code;
}

status command_bench_serve(int argc, char **argv) {
    bench_settings settings = {.seed = (int64_t)mix64((uint64_t)(clock_now_us() + time(NULL)))};
    option_group groups[] = {CLIENT_OPTION_GROUPS(&settings.run.target.client),
                             {workload_option_table, &settings.run.workload},
                             {latency_limit_option_table, &settings.run.limits},
                             {bench_option_table, &settings}};
    command_line command = {
        .usage = "baton bench serve [OPTIONS]",
        .summary =
            "Loads a running server with prompts of random token ids, and reports throughput, latency and "
            "goodput. A stream that is cut off counts as a failure. Except in --find-goodput, any failure "
            "makes the exit status 1.",
        .groups = groups,
        .group_count = COUNT_OF(groups),
    };
    TRY(options_parse(&command, argc, argv, NULL));
    TRY(check_settings(&settings));
    settings.run.workload.seed = (uint64_t)settings.seed;
    settings.run.load.temperature = (float)settings.temperature;
    Baton__V1__GetModelRequest about = BATON__V1__GET_MODEL_REQUEST__INIT;
    if (!settings.run.target.url)
        TRY(client_call(&settings.run.target.client, "GetModel", &about.base, take_model_limits,
                        &settings.run.workload));

    json_t *baseline = NULL, *report = NULL;
    status code = settings.baseline_path ? read_baseline(settings.baseline_path, &baseline) : STATUS_OK;
    if (code == STATUS_OK) code = measure(&settings, &report);
    if (code == STATUS_OK) code = publish(&settings, report, baseline);
    json_decref(baseline);
    return code;
}
