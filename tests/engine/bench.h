// Engines on simulated devices, under the least router that can drive them. Pages are checked after every
// turn.
#pragma once

#include "tests/support/unit.h"

#include "common/base/memory.h"
#include "common/engine/engine.h"
#include "common/kv/page_key.h"
#include "common/simulated/network.h"

enum { BENCH_VOCABULARY = 500, BENCH_CONTEXT = 8192, BENCH_MAX_CHOICES = 4, BENCH_MAX_NODES = 3 };

typedef struct bench bench;
typedef struct node node;

typedef struct {
    node *node;
    engine_session *session;
    load_message load;       // the latest
    size_t cached_pages[3];  // by tier, as the cache events have it
    VECTOR(uint64_t) hints;
    VECTOR(uint8_t) tiers;
    bool hung_up;
} bench_link;

struct node {
    bench *bench;
    device *device, *draft_device;
    draft_model draft;
    kv_port *port;
    void *host_memory;
    engine *engine;
    bench_link links[ROLE_COUNT];
    VECTOR(int64_t) wakes;
    int64_t next_us;
};

typedef enum { CALL_WAITING, CALL_RESERVING, CALL_RUNNING, CALL_OVER } call_stage;

typedef struct {
    // Set these before the bench next runs.
    VECTOR(int32_t) prompt;
    sampler settings;
    uint32_t boundary, choices, max_tokens, min_tokens;
    int32_t priority;
    bool logprobs, score_prompt;
    node *prefiller, *peer;  // the peer is asked for the prompt's whole pages
    int64_t start_us;

    call_stage stage;
    wire_outcome outcome;
    char message[STATUS_MESSAGE_BYTES];
    VECTOR(int32_t) output[BENCH_MAX_CHOICES];
    wire_finish finish[BENCH_MAX_CHOICES];
    VECTOR(float) scores, prompt_scores;  // of the first choice
    uint32_t attempts, preemptions, refusals, decode_hits, cached_tokens;
    uint64_t sent_bytes;
    int64_t first_token_us, last_token_us, longest_gap_us;

    uint64_t attempt;
    int64_t retry_us;
    kv_ticket ticket, fetch_ticket;
    uint32_t fetch_first_page;
    bool needs_prefill, needs_share, needs_skip, needs_retry;
} call;

// Zero fields take a default.
typedef struct {
    bool one_engine, second_prefiller;
    uint32_t decode_pages, prefill_pages, host_pages;
    uint32_t batch, step_tokens, shared_step_tokens, max_drafts, draft_step_us;
    bool draft_model, drafts_pass_the_host;
    double predictability;
    step_costs decode_costs;
} bench_options;

struct bench {
    int64_t now_us, heartbeat_us;
    simulated_model model;
    simulated_network *network;
    node nodes[BENCH_MAX_NODES];
    size_t node_count;
    node *decoder, *prefiller, *second_prefiller;
    VECTOR(call *) calls;
    uint64_t attempt_count;
    // The next `faults` pieces, or copies from the host tier, meet this fate.
    piece_fate fate;
    uint32_t faults;
    bool silent;  // the router sends no heartbeats
};

bench *bench_create(bench_options options);
// Asserts that nothing is held any more.
void bench_destroy(bench *self);

// A call of one choice. Prompts from the same `text` are prefixes of each other.
call *bench_call(bench *self, uint64_t text, uint32_t prompt_length, uint32_t max_tokens);
void bench_cancel(bench *self, call *target);
void bench_send(node *target, model_role kind, order_message *order);

// Handles the next moment at which anything happens.
void bench_step(bench *self);
void bench_run_for(bench *self, int64_t duration_us);
// Until every call is over, and nothing is held.
void bench_finish(bench *self);

// Asserts that the call ended well, with the tokens and log probabilities that the model alone would give.
void assert_exact(const bench *self, const call *target);
const role_counters *bench_counters(const bench *self, model_role kind);
