// The requests of a run: when each arrives, how long it is, and what its prompt holds.
#pragma once

#include <stdint.h>

#include "common/base/memory.h"
#include "common/base/options.h"

enum { WORKLOAD_MAX_REQUESTS = 1 << 22, WORKLOAD_MAX_TOKENS = 1 << 22 };

typedef struct {
    uint32_t count;  // 0 takes all of a trace
    uint32_t input_tokens, output_tokens;
    double length_spread;    // lengths vary evenly by this fraction either way
    uint32_t shared_prefix;  // tokens that every prompt begins with
    uint32_t prefix_count;   // different ones, of which each prompt takes one at random; 0 is 1
    double rate;             // Poisson arrivals a second; 0 for none
    const char *trace_path;  // or NULL
    double trace_speed;      // 0 ignores the trace's times
    uint32_t trace_start;    // requests of the trace to leave out; times count from the next
    uint32_t vocabulary;
    uint32_t max_context;  // 0 if unknown
    uint64_t seed;
} workload_options;

// Fills a workload_options, but for its last three fields.
extern const option workload_option_table[];
status workload_check(const workload_options *options);

typedef struct {
    int64_t arrival_us;
    uint32_t input_tokens, output_tokens;
    size_t first_block, block_count;  // in `block_ids`
} workload_request;

typedef struct {
    workload_options options;
    VECTOR(workload_request) requests;
    VECTOR(uint64_t) block_ids;  // of a trace that records shared prefixes
    bool is_timed;               // otherwise each request starts as soon as the concurrency allows
    size_t skipped;              // requests of the trace that the context is too short for
} workload;

typedef VECTOR(int32_t) token_vector;

status workload_create(const workload_options *options, workload *out);
void workload_free(workload *self);

// Replaces `prompt`. Prompts share only what the options or the trace ask for, and none outlasts a change of
// seed.
void workload_write_prompt(const workload *self, size_t index, token_vector *prompt);
