// The inside of an engine, as its roles see it.
//
// Roles are level-triggered. Orders, ended steps and ended transfers only change the state of attempts; then
// advance() looks at that state and decides what happens next. So the order of events never matters.
#pragma once

#include "common/base/memory.h"
#include "common/engine/attempt.h"
#include "common/engine/engine.h"
#include "common/engine/step_meter.h"
#include "common/kv/host_tier.h"
#include "common/kv/page_pool.h"

struct engine {
    engine_options options;
    page_pool *pool;
    host_tier *host;  // NULL without a host tier
    engine_role *roles[ROLE_COUNT];
    VECTOR(engine_session *) sessions;
    int64_t now_us;
    int64_t next_us;            // when the next turn is due, at the latest
    int64_t drain_deadline_us;  // INT64_MAX until a drain begins
    bool needs_turn;            // something has happened in this turn that a role may not have seen
    bool handed_over_in_place;  // by the latest handoff

    // For sharing.h.
    uint32_t streams;                  // the sequences that are generating
    uint64_t prefill_steps_at_decode;  // how many had ended when the latest decode step was launched
};

// The first member of each role's own state.
struct engine_role {
    const role_class *class;
    engine *engine;
    executor *executor;
    step_limits limits;
    hello_message hello;
    VECTOR(attempt *) attempts;  // by rank, the most urgent first
    step_meter meter;
    role_counters counters;
};

struct role_class {
    model_role kind;
    size_t role_bytes, attempt_bytes;
    void (*start)(engine_role *self);
    void (*stop)(engine_role *self);

    // Takes on a new attempt, or fails: STATUS_RESOURCE_EXHAUSTED if it may succeed later, or
    // STATUS_INVALID_ARGUMENT. Either way, clear_attempt() follows in the end.
    status (*admit)(attempt *fresh, const order_message *order);
    // Takes an order, other than a cancel, for an attempt under way.
    void (*amend)(attempt *target, const order_message *order);
    // Whether a step or a copy still names the pages of an attempt that has ended.
    bool (*is_busy)(const attempt *target);
    void (*clear_attempt)(attempt *target);

    // Moves attempts on, and launches the steps that are due.
    status (*advance)(engine_role *self);
    // `number` counts the role's steps from 0.
    void (*step_ended)(engine_role *self, uint64_t number, const step_result *result, int64_t duration_us);
    // Sets `sequences` and `backlog_tokens`.
    void (*describe)(const engine_role *self, load_message *load);

    // These may be NULL. The first adds one to holders[page] for each page that the role holds for an
    // attempt, beyond those below its boundary.
    void (*count_holds)(const attempt *target, uint32_t *holders);
    void (*take_grammar)(engine_role *self, uint64_t job, grammar *compiled, const char *error);
};

// For a role's table: the methods that may not be NULL, which its file defines under these names.
#define ROLE_REQUIRED_METHODS                                                         \
    .start = start, .stop = stop, .admit = admit, .amend = amend, .is_busy = is_busy, \
    .clear_attempt = clear_attempt, .advance = advance, .step_ended = step_ended, .describe = describe

status role_launch(engine_role *self, const step *batch);
// Destroys the attempts that have ended and that nothing names any more.
void role_sweep(engine_role *self);
// Asks for a turn no later than this.
void role_wake_at(engine_role *self, int64_t time_us);
// Publishes the pages from `first` to before `end` of an attempt's prompt.
void role_publish(const attempt *source, uint32_t first, uint32_t end);
