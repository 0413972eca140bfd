#include "cli/bench_serve/run.h"

#include <math.h>

enum { REQUESTS_PER_STREAM = 4, LEAST_DEFAULT_REQUESTS = 16, DEFAULT_ARRIVALS_S = 30 };

static void fill_defaults(run_settings *self) {
    workload_options *shape = &self->workload;
    bool has_arrivals = shape->rate > 0 || (shape->trace_path && shape->trace_speed > 0);
    if (!has_arrivals && !self->load.concurrency) self->load.concurrency = 1;
    if (shape->count || shape->trace_path) return;
    double wanted = has_arrivals ? shape->rate * DEFAULT_ARRIVALS_S
                                 : (double)self->load.concurrency * REQUESTS_PER_STREAM;
    shape->count = self->load.duration_s > 0
                       ? WORKLOAD_MAX_REQUESTS
                       : (uint32_t)fmin(fmax(wanted, LEAST_DEFAULT_REQUESTS), WORKLOAD_MAX_REQUESTS);
}

// One tiny request on each connection. It also finds a server that is down before the run begins.
static status warm_up(const run_settings *self, struct event_base *loop, load_target *target) {
    workload_options shape = {.count = self->target.url ? 1 : self->target.connections,
                              .input_tokens = 2,
                              .output_tokens = 2,
                              .vocabulary = self->workload.vocabulary};
    workload requests;
    TRY(workload_create(&shape, &requests));
    load_record record = {};
    load_run(loop, target, &requests, &(load_options){.temperature = self->load.temperature}, &record);
    status code = record.failed
                      ? fail(STATUS_UNAVAILABLE, "a warm-up request failed: %s", record.first_failure)
                      : STATUS_OK;
    load_record_free(&record);
    workload_free(&requests);
    return code;
}

static status measure(const run_settings *self, const workload *requests, load_record *record) {
    // The default clock is coarse, and would put its steps into the arrival times.
    struct event_config *config = event_config_new();
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER);
    struct event_base *loop = event_base_new_with_config(config);
    event_config_free(config);
    load_target *target = NULL;
    status code = (self->target.url ? http_target_create : grpc_target_create)(loop, &self->target, &target);
    if (code == STATUS_OK && !self->skip_warm_up) code = warm_up(self, loop, target);
    if (code == STATUS_OK) load_run(loop, target, requests, &self->load, record);
    if (target) target->destroy(target);
    event_base_free(loop);
    return code;
}

// Drops the requests that are due after the run, and returns the rate at which the others arrive, or 0.
static double fit_to_duration(workload *requests, double duration_s) {
    size_t *count = &requests->requests.count;
    while (duration_s > 0 && *count > 1 &&
           (double)requests->requests.items[*count - 1].arrival_us > duration_s * 1e6)
        --*count;
    int64_t last_us = requests->requests.items[*count - 1].arrival_us;
    return last_us ? (double)(*count - 1) * 1e6 / (double)last_us : 0;
}

status bench_run(const run_settings *given, json_t **report) {
    run_settings settings = *given;
    fill_defaults(&settings);
    workload requests;
    TRY(workload_create(&settings.workload, &requests));
    double offered = fit_to_duration(&requests, settings.load.duration_s);
    if (settings.attainment_percent > 0) {
        settings.load.limits = &settings.limits;
        settings.load.most_misses = misses_allowed(requests.requests.count, settings.attainment_percent);
    }
    load_record record = {};
    status code = measure(&settings, &requests, &record);
    if (code == STATUS_OK) {
        *report = report_create(&record, &requests, &settings.limits);
        if (offered > 0) json_object_set_new(*report, "offered_requests_per_s", json_real(offered));
        if (settings.load.limits)
            json_object_set_new(*report, "attained",
                                json_boolean(record.misses <= settings.load.most_misses));
    }
    load_record_free(&record);
    workload_free(&requests);
    return code;
}
