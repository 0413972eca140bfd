// A worker without its sockets, threads and clock: orders and the time go in, and steps, transfers and
// reports come out. The same code runs in common/worker's shell and in the simulation.
//
// An engine owns one page pool, and runs one role on it or both. One thread makes every call.
#pragma once

#include <stdint.h>

#include "common/compute/backend.h"
#include "common/engine/messages.h"
#include "common/engine/protocol.h"
#include "common/engine/step_meter.h"
#include "common/kv/transport.h"
#include "common/model/formats.h"

typedef struct engine engine;
typedef struct engine_session engine_session;
typedef struct role_class role_class;  // prefill_role or decode_role
typedef struct grammar grammar;

// A draft model's steps must have room for this many tokens of each sequence.
enum { DRAFT_TOKENS_PER_SEQUENCE = 16 };

// A small model with the same vocabulary, started on a device and a pool of its own, and paired with the
// decode role's executor.
typedef struct {
    const backend *backend;
    executor *executor;
    step_limits limits;
    uint32_t pages;
    uint32_t vocabulary;  // at most the target's, whose further ids are padding
    bool feeds_target;    // false if the target has other ranks, whose drafts must pass through the host
} draft_model;

typedef struct {
    const role_class *class;  // NULL if the engine does not have this role
    executor *executor;       // loaded and started
    step_limits limits;
    // Must outlive the engine, which fills in the role, the address, the context and the sizes.
    const hello_message *hello;
} role_options;

// None of these may call the engine back.
typedef struct {
    // Sends a report, which lasts until the call returns, to the `peer` of a session.
    void (*report)(void *peer, const report_message *report);
    // The router has gone silent. Its session is closed already.
    void (*hang_up)(void *peer, const char *reason);
    // Starts compiling a copy of `source`, and later calls engine_take_grammar(). NULL refuses grammars.
    void (*compile_grammar)(void *context, uint64_t job, const uint8_t *source, size_t length);
    // Hears of each step that ends. May be NULL.
    void (*note_step)(void *context, model_role kind, const step_size *size, int64_t duration_us);
    void *context;
} engine_hooks;

typedef struct {
    const backend *backend;
    const kv_transport *transport;
    kv_port *port;  // NULL if the required transport is missing: the worker stays unready
    uint32_t pages;
    uint32_t vocabulary;
    role_options roles[ROLE_COUNT];
    engine_hooks hooks;

    // The prefill role's host tier: `host_pages` pieces of one page each, `host_stride_bytes` apart.
    void *host_memory;
    uint32_t host_pages;
    size_t host_stride_bytes;
    // With both roles: the least that a prefill step is cut to while streams are being decoded. 0 never cuts.
    uint32_t shared_step_tokens;
    uint32_t max_drafts;       // for one sequence in one step; 0 turns speculation off
    const draft_model *draft;  // NULL: drafts come from lookup alone
} engine_options;

engine *engine_create(const engine_options *options);
// Closes the sessions and drops all work. Close the port and unload the executors first.
void engine_destroy(engine *self);

// Takes a session's first message. Fails if it asks for a role or a version that this engine lacks.
status engine_open_session(engine *self, const orders_message *first, void *peer, int64_t now_us,
                           engine_session **out);
void engine_receive(engine_session *session, const orders_message *orders, int64_t now_us);
// Cancels the session's attempts.
void engine_close_session(engine_session *session);
// Takes over the reference to `compiled`, which is NULL if compiling failed with `error`.
void engine_take_grammar(engine *self, uint64_t job, grammar *compiled, const char *error);

// Collects what has ended, launches what can start, and reports. Call it after any call above, whenever the
// device or the port wakes, and at *next_us. A failure is the device's, and fatal.
status engine_run(engine *self, int64_t now_us, int64_t *next_us);

// Refuses new attempts from now on, and at the deadline ends those that are left.
void engine_drain(engine *self, int64_t deadline_us);

// Totals since the start.
typedef struct {
    uint64_t steps, step_tokens, busy_us;
    uint64_t attempts[WIRE_OUTCOME(INVALID) + 1];  // by outcome; cancelled ones count as UNSPECIFIED
    uint64_t cached_tokens, host_tokens,
        fetched_tokens;  // prompt tokens found on the device, the host, a peer
    uint64_t generated_tokens, sequence_steps, drafted_tokens, accepted_tokens;
} role_counters;

typedef struct {
    wire_state state;
    uint32_t pages, pages_in_use, pages_cached, host_pages_cached;
    uint32_t attempts;  // of either role, those that are ending included
    uint32_t running;   // those that no longer wait for their turn or their KV
} engine_status;

engine_status engine_describe(const engine *self, int64_t now_us);
// What a role would report now.
load_message engine_load(const engine *self, model_role kind);
// The decode role's throughput, as a share of what it would be with the pool or the batch full. Page use and
// step time shoot up near the limit, but this grows in step with the load, so an autoscaler can follow it.
double engine_decode_saturation(const engine *self);
// NULL for a role that the engine lacks.
const role_counters *engine_counters(const engine *self, model_role kind);
// Asserts that each page is free, cached, or held exactly as often as attempts and copies name it.
void engine_check_pages(const engine *self);
