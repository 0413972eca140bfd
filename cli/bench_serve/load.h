// Sends a workload to a target on schedule, and times every token.
#pragma once

#include "cli/bench_serve/target.h"
#include "cli/workload/workload.h"

// A request counts towards goodput if it is inside both. 0 is no limit.
typedef struct {
    double first_token_ms, per_token_ms;
} latency_limits;

typedef struct {
    uint32_t concurrency;  // the most requests in flight; 0 for no limit
    double duration_s;     // with no arrival times, start no request after this; 0 for no limit
    float temperature;
    // With `limits`, the run is abandoned once more than `most_misses` have failed or been outside them.
    const latency_limits *limits;
    size_t most_misses;
} load_options;

// A request that got all its tokens.
typedef struct {
    uint32_t input_tokens, output_tokens, cached_tokens;
    // From when it was due, so that a generator or a server that falls behind cannot hide the wait.
    double first_token_ms, last_token_ms;
} load_sample;

// NaN for a request of one token.
double load_sample_per_token_ms(const load_sample *sample);
bool latency_limits_admit(const latency_limits *limits, const load_sample *sample);

static inline size_t misses_allowed(size_t requests, double attainment_percent) {
    return (size_t)((double)requests * (100 - attainment_percent) / 100);
}

typedef struct {
    VECTOR(load_sample) samples;
    VECTOR(double) gaps_ms;  // between the messages of each stream
    size_t failed, misses;   // a miss has failed, or was outside the limits
    size_t abandoned;        // open when the run had too many misses
    char *first_failure;     // or NULL
    double elapsed_s, own_cpu_s;
} load_record;

// Runs `loop` until every request has ended, or the run is abandoned. `record` starts zeroed.
void load_run(struct event_base *loop, load_target *target, const workload *requests,
              const load_options *options, load_record *record);
void load_record_free(load_record *self);
