#include "cli/workload/workload.h"

#include <math.h>

#include "cli/workload/trace.h"
#include "common/base/numbers.h"

#define FIELD(name) offsetof(workload_options, name)

const option workload_option_table[] = {
    {"rate", OPTION_NUMBER, FIELD(rate), "R", NULL, "Poisson arrivals, in requests a second"},
    {"trace", OPTION_TEXT, FIELD(trace_path), "FILE", NULL,
     "Take times, lengths and shared prefixes from a Mooncake or Azure trace"},
    {"speed", OPTION_NUMBER, FIELD(trace_speed), "X", "1",
     "Replay the trace this many times as fast; 0 ignores its times"},
    {"trace-start", OPTION_COUNT, FIELD(trace_start), "N", "0", "Leave out the trace's first N requests"},
    {"requests", OPTION_COUNT, FIELD(count), "N", NULL,
     "How many to send; by default enough for steady figures, or the whole trace"},
    {"input-tokens", OPTION_COUNT, FIELD(input_tokens), "N", "128", "The length of each prompt"},
    {"output-tokens", OPTION_COUNT, FIELD(output_tokens), "N", "128", "The length of each answer"},
    {"length-spread", OPTION_NUMBER, FIELD(length_spread), "F", "0",
     "Vary both lengths evenly by this fraction either way"},
    {"shared-prefix", OPTION_COUNT, FIELD(shared_prefix), "N", "0",
     "Begin every prompt with the same N tokens"},
    {"prefixes", OPTION_COUNT, FIELD(prefix_count), "N", "1",
     "Draw that prefix from this many different ones"},
    {},
};

status workload_check(const workload_options *options) {
    const option_range ranges[] = {
        {"requests", options->count, 0, WORKLOAD_MAX_REQUESTS},
        {"rate", options->rate, options->rate == 0 ? 0 : 1e-3, 1e6},
        {"speed", options->trace_speed, options->trace_speed == 0 ? 0 : 1e-3, 1e6},
        {"input-tokens", options->input_tokens, 1, WORKLOAD_MAX_TOKENS},
        {"output-tokens", options->output_tokens, 1, WORKLOAD_MAX_TOKENS},
        {"length-spread", options->length_spread, 0, 1},
        {"shared-prefix", options->shared_prefix, 0,
         options->trace_path ? WORKLOAD_MAX_TOKENS : options->input_tokens},
    };
    TRY(options_check_ranges(ranges, COUNT_OF(ranges)));
    if (!options->trace_path || options->rate == 0) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "a trace has its own arrivals: use --speed, not --rate");
}

static uint32_t vary(uint32_t length, double spread, uint64_t *random) {
    return (uint32_t)fmax(1, round(length * (1 + spread * (2 * random_unit(random) - 1))));
}

static void add_synthetic(workload *self) {
    const workload_options *options = &self->options;
    // Times and lengths are the same in every run, so that runs compare.
    uint64_t random = 0;
    double arrival_s = 0;
    self->is_timed = options->rate > 0;
    for (uint32_t i = 0; i < options->count; i++) {
        workload_request request = {.arrival_us = (int64_t)(arrival_s * 1e6)};
        request.input_tokens = vary(options->input_tokens, options->length_spread, &random);
        request.output_tokens = vary(options->output_tokens, options->length_spread, &random);
        VECTOR_PUSH(&self->requests, request);
        if (self->is_timed) arrival_s -= log1p(-random_unit(&random)) / options->rate;
    }
}

static status add_traced(workload *self) {
    const workload_options *options = &self->options;
    TRY(trace_read(options->trace_path, self));
    self->is_timed = options->trace_speed > 0;
    if (options->trace_start >= self->requests.count)
        return fail(STATUS_INVALID_ARGUMENT, "--trace-start must be below the %zu requests of %s",
                    self->requests.count, options->trace_path);
    int64_t start_us = self->requests.items[options->trace_start].arrival_us;
    size_t kept = 0;
    for (size_t i = options->trace_start;
         i < self->requests.count && (!options->count || kept < options->count); i++) {
        workload_request request = self->requests.items[i];
        if (options->max_context && request.input_tokens + request.output_tokens > options->max_context) {
            self->skipped++;
            continue;
        }
        request.arrival_us =
            self->is_timed ? (int64_t)((double)(request.arrival_us - start_us) / options->trace_speed) : 0;
        self->requests.items[kept++] = request;
    }
    self->requests.count = kept;
    if (kept) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "no request of %s fits a context of %u tokens", options->trace_path,
                options->max_context);
}

status workload_create(const workload_options *options, workload *out) {
    *out = (workload){.options = *options};
    if (!options->trace_path) {
        add_synthetic(out);
        return STATUS_OK;
    }
    status result = add_traced(out);
    if (result != STATUS_OK) workload_free(out);
    return result;
}

void workload_free(workload *self) {
    free(self->requests.items);
    free(self->block_ids.items);
    *self = (workload){};
}

static void write_tokens(uint64_t random, uint32_t vocabulary, int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++) tokens[i] = (int32_t)((random_next(&random) >> 32) * vocabulary >> 32);
}

void workload_write_prompt(const workload *self, size_t index, token_vector *prompt) {
    const workload_options *options = &self->options;
    const workload_request *request = &self->requests.items[index];
    VECTOR_RESERVE(prompt, request->input_tokens);
    prompt->count = request->input_tokens;

    uint64_t shared = mix64(options->seed), own = mix64(~shared + index);
    size_t written = MIN(options->shared_prefix, prompt->count);
    write_tokens(mix64(shared + own % MAX(options->prefix_count, 1)), options->vocabulary, prompt->items,
                 written);
    for (size_t i = 0; i < request->block_count && written < prompt->count; i++) {
        size_t count = MIN(TRACE_BLOCK_TOKENS, prompt->count - written);
        uint64_t id = self->block_ids.items[request->first_block + i];
        write_tokens(mix64(shared ^ mix64(id + 1)), options->vocabulary, prompt->items + written, count);
        written += count;
    }
    write_tokens(own, options->vocabulary, prompt->items + written, prompt->count - written);
}
