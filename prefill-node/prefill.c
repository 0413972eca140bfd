// The prefill scheduler. Half of each step goes to the most urgent jobs and the rest to the shortest, so a
// short prompt never waits for the whole of a long one, and a long one never starves.
#include "prefill-node/prefill.h"

#include "common/engine/sharing.h"
#include "prefill-node/job.h"

enum { QUEUE_LIMIT = 1024 };

typedef struct {
    prefill_job *job;
    uint32_t end_position;
} chunk;

typedef VECTOR(chunk) chunk_list;

typedef struct {
    engine_role base;
    chunk_list steps[STEPS_IN_FLIGHT];  // step N is at N % STEPS_IN_FLIGHT
    VECTOR(prefill_job *) by_length;
    step_sequence *sequences;
} prefiller;

typedef struct {
    chunk_list *chunks;
    uint32_t tokens;     // taken so far
    bool pages_ran_out;  // for some job: later ones must not take what it waits for
} step_plan;

static prefill_job *job_at(const engine_role *self, size_t index) {
    return (prefill_job *)self->attempts.items[index];
}

static void start(engine_role *base) {
    ((prefiller *)base)->sequences = NEW_ARRAY(step_sequence, base->limits.sequences);
    base->hello.max_sequences = QUEUE_LIMIT;
}

static void stop(engine_role *base) {
    prefiller *self = (prefiller *)base;
    for (size_t i = 0; i < STEPS_IN_FLIGHT; i++) free(self->steps[i].items);
    free((void *)self->by_length.items);
    free(self->sequences);
}

static status admit(attempt *fresh, const order_message *order) {
    if (fresh->owner->attempts.count >= QUEUE_LIMIT) {
        return fail(STATUS_RESOURCE_EXHAUSTED, "the prefill queue is full");
    }
    return job_take_order((prefill_job *)fresh, order);
}

static void amend(attempt *target, const order_message *order) {
    if (order->kind_case == WIRE_ORDER(SKIP_FETCH)) ((prefill_job *)target)->fetch_deadline_us = INT64_MIN;
}

static bool is_busy(const attempt *target) {
    const prefill_job *job = (const prefill_job *)target;
    return job->written_tokens < job->launched_tokens || job->restores.pending > 0;
}

static void clear_attempt(attempt *target) { free(((prefill_job *)target)->address.data); }

static uint64_t backlog_tokens(const engine_role *self) {
    uint64_t tokens = 0;
    for (size_t i = 0; i < self->attempts.count; i++) {
        if (!attempt_has_ended(self->attempts.items[i])) tokens += job_remaining_tokens(job_at(self, i));
    }
    return tokens;
}

static void describe(const engine_role *self, load_message *load) {
    load->sequences = (uint32_t)self->attempts.count;
    load->backlog_tokens = backlog_tokens(self);
    for (size_t i = 0; i < self->attempts.count; i++) {
        load->backlog_tokens += job_at(self, i)->launched_tokens - job_at(self, i)->written_tokens;
    }
}

// Whether another job is about to publish the first page that this one lacks. Waiting for it means that a
// burst of prompts with one new prefix computes the prefix once.
static bool prefix_is_under_way(const engine_role *self, prefill_job *job) {
    uint32_t page = job->held_pages = job_count_held_pages(job);
    if (page == attempt_whole_pages(&job->base)) return false;
    for (size_t i = 0; i < self->attempts.count; i++) {
        const prefill_job *other = job_at(self, i);
        bool lacks_page = other->stage != JOB_QUEUED && !attempt_has_ended(&other->base) &&
                          other->written_tokens / PAGE_TOKENS <= page &&
                          page < attempt_whole_pages(&other->base);
        if (lacks_page && page_key_equal(&other->base.keys[page], &job->base.keys[page])) return true;
    }
    return false;
}

static bool holds_pages(const engine_role *self) {
    for (size_t i = 0; i < self->attempts.count; i++) {
        if (self->attempts.items[i]->pages) return true;
    }
    return false;
}

static void try_to_start(engine_role *self, prefill_job *job, step_plan *plan) {
    if ((plan->pages_ran_out && !job->in_place) || prefix_is_under_way(self, job) || job_start(job)) return;
    // Pages that the decode role holds may be waiting for KV from a worker that is waiting in turn for ours.
    if (self->engine->roles[ROLE_DECODE] && !holds_pages(self)) {
        attempt_end(&job->base, WIRE_OUTCOME(FULL), "decoding has taken the pages");
    } else {
        plan->pages_ran_out = true;
    }
}

// Gives a job as much of the step as it can use, until the step has `limit_tokens`.
static void add_to_step(engine_role *self, prefill_job *job, step_plan *plan, uint32_t limit_tokens) {
    if (job->chunk_tokens == 0 && plan->chunks->count == self->limits.sequences) return;
    if (job->stage == JOB_QUEUED && !attempt_has_ended(&job->base)) try_to_start(self, job, plan);
    if (job->stage != JOB_COMPUTING || attempt_has_ended(&job->base)) return;
    uint32_t tokens = MIN(job_remaining_tokens(job) - job->chunk_tokens, limit_tokens - plan->tokens);
    if (tokens > 0 && job->chunk_tokens == 0) VECTOR_PUSH(plan->chunks, (chunk){.job = job});
    job->chunk_tokens += tokens;
    plan->tokens += tokens;
}

static int compare_lengths(const void *left, const void *right) {
    const prefill_job *a = *(prefill_job *const *)left, *b = *(prefill_job *const *)right;
    uint32_t a_tokens = job_remaining_tokens(a) - a->chunk_tokens,
             b_tokens = job_remaining_tokens(b) - b->chunk_tokens;
    if (a_tokens != b_tokens) return a_tokens < b_tokens ? -1 : 1;
    return (a->base.rank_us > b->base.rank_us) - (a->base.rank_us < b->base.rank_us);
}

static void plan_step(prefiller *self, chunk_list *chunks, uint32_t budget_tokens) {
    engine_role *base = &self->base;
    step_plan plan = {.chunks = chunks};
    uint32_t urgent_tokens = DIVIDE_UP(budget_tokens, 2);
    self->by_length.count = 0;
    for (size_t i = 0; i < base->attempts.count; i++) {
        if (plan.tokens < urgent_tokens) add_to_step(base, job_at(base, i), &plan, urgent_tokens);
        VECTOR_PUSH(&self->by_length, job_at(base, i));
    }
    qsort((void *)self->by_length.items, self->by_length.count, sizeof(prefill_job *), compare_lengths);
    for (size_t i = 0; i < self->by_length.count && plan.tokens < budget_tokens; i++) {
        add_to_step(base, self->by_length.items[i], &plan, budget_tokens);
    }
}

static status launch_step(prefiller *self, chunk_list *chunks) {
    step batch = {self->sequences, (uint32_t)chunks->count,
                  .load = {backlog_tokens(&self->base), self->base.engine->streams}};
    for (size_t i = 0; i < chunks->count; i++) {
        const prefill_job *job = chunks->items[i].job;
        chunks->items[i].end_position = job->launched_tokens + job->chunk_tokens;
        batch.load.waiting_tokens -= job->chunk_tokens;
        self->sequences[i] = (step_sequence){.start = job->launched_tokens,
                                             .token_count = job->chunk_tokens,
                                             .tokens = job->base.tokens + job->launched_tokens,
                                             .pages = job->base.pages};
    }
    TRY(role_launch(&self->base, &batch));
    for (size_t i = 0; i < chunks->count; i++) job_chunk_launched(chunks->items[i].job);
    return STATUS_OK;
}

static status launch_steps(prefiller *self) {
    engine_role *base = &self->base;
    uint32_t budget_tokens = sharing_prefill_tokens(base->engine);
    while (base->attempts.count > 0 && step_meter_in_flight(&base->meter) < STEPS_IN_FLIGHT) {
        // A step that would have to queue waits until it is full: more prompts may come meanwhile.
        if (step_meter_in_flight(&base->meter) > 0 && backlog_tokens(base) < budget_tokens) break;
        chunk_list *chunks = &self->steps[base->meter.launched % STEPS_IN_FLIGHT];
        plan_step(self, chunks, budget_tokens);
        if (chunks->count == 0) break;
        TRY(launch_step(self, chunks));
    }
    return STATUS_OK;
}

// A job that needs a transfer before any arithmetic, or no arithmetic at all, does not wait for a step.
static void start_early(engine_role *self, prefill_job *job) {
    if (job->is_share) {
        if (!job_start(job)) attempt_end(&job->base, WIRE_OUTCOME(FULL), "no pages are free");
        return;
    }
    bool fetches = job->fetch_pages > job->held_pages && self->engine->now_us < job->fetch_deadline_us;
    bool has_room = page_pool_in_use(self->engine->pool) < page_pool_size(self->engine->pool) / 2;
    if (fetches && has_room && !prefix_is_under_way(self, job)) job_start(job);
}

static status advance(engine_role *base) {
    for (size_t i = 0; i < base->attempts.count; i++) {
        prefill_job *job = job_at(base, i);
        if (job->stage == JOB_QUEUED && !attempt_has_ended(&job->base)) start_early(base, job);
        job_advance(job);
    }
    role_sweep(base);
    TRY(launch_steps((prefiller *)base));
    role_sweep(base);
    return STATUS_OK;
}

static void step_ended(engine_role *base, uint64_t number, const step_result *result, int64_t duration_us) {
    (void)result, (void)duration_us;
    chunk_list *chunks = &((prefiller *)base)->steps[number % STEPS_IN_FLIGHT];
    for (size_t i = 0; i < chunks->count; i++)
        job_chunk_written(chunks->items[i].job, chunks->items[i].end_position);
    chunks->count = 0;
}

const role_class prefill_role = {
    .kind = ROLE_PREFILL,
    .role_bytes = sizeof(prefiller),
    .attempt_bytes = sizeof(prefill_job),
    ROLE_REQUIRED_METHODS,
};
