#include "kernels/cpu/executor.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/cpu/copier.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/forward.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/rendezvous.h"

typedef enum { COMMAND_STEP, COMMAND_SET_SLOT, COMMAND_COPY_PAGE } command_kind;

// The first member of each of the three structures below.
typedef struct command {
    struct command *next;
    command_kind kind;
} command;

typedef struct {
    command header;
    uint32_t source, target;
} page_command;

typedef struct {
    command header;
    uint32_t slot, history_length;
    slot_state state;
    int32_t history[];
} slot_command;

// A launched step with its own copy of every array, and room for its results. These are reused, not freed.
typedef struct {
    command header;
    step batch;
    uint8_t *inputs;  // holds what `batch` points to
    step_outputs results;
    uint32_t output_count;
    executor *partner;       // if it waits for one,
    uint64_t partner_steps;  // until so many of its steps have ended
    VECTOR(float) logits;
    VECTOR(float) taps;  // the residual, first as given and then as left, and then each tapped input
} step_command;

struct executor {
    device *owner;
    uint8_t *memory, *drafting_memory;
    size_t memory_bytes, drafting_bytes;
    executor *partner;
    bool drafts;
    forward pass;
    pthread_t thread;
    step_command steps[DRAFT_STEPS_IN_FLIGHT];
    uint64_t steps_launched, steps_polled;

    // Guarded by the device's lock.
    pthread_cond_t command_queued, step_ended;
    command *oldest, *newest;
    uint64_t command_count, steps_ended;
    bool stopping;
};

static size_t mask_words(const executor *self) { return DIVIDE_UP(self->pass.code.shape.vocabulary, 32); }

static uint32_t flight_count(const executor *self) {
    return self->drafts ? DRAFT_STEPS_IN_FLIGHT : STEPS_IN_FLIGHT;
}

// The most that copy_step() can need.
static size_t step_input_bytes(const executor *self) {
    const step_limits *limits = &self->pass.limits;
    size_t words = (size_t)limits->sequences * DIVIDE_UP(limits->context, PAGE_TOKENS) + limits->tokens +
                   limits->outputs * (1 + mask_words(self));
    return limits->sequences * sizeof(step_sequence) + words * sizeof(uint32_t);
}

static void lay_out_steps(executor *self, uint32_t first, layout *memory) {
    uint32_t outputs = self->pass.limits.outputs, op_count = self->pass.code.shape.op_count;
    for (step_command *entry = self->steps + first; entry < self->steps + flight_count(self); entry++) {
        entry->results.tokens = LAYOUT_ARRAY(memory, int32_t, outputs);
        entry->results.fed = LAYOUT_ARRAY(memory, int32_t, outputs);
        entry->results.logprobs = LAYOUT_ARRAY(memory, row_logprobs, outputs);
        entry->results.op_times = LAYOUT_ARRAY(memory, op_time, op_count);
        entry->results.inputs = LAYOUT_ARRAY(memory, float *, op_count);
        entry->inputs = layout_take(memory, step_input_bytes(self));
    }
}

// Returns the weights' share of the bytes.
static size_t lay_out(executor *self, const program *code, const step_limits *limits, layout *memory) {
    self->pass = (forward){.kernels = self->owner->kernels, .pages = &self->owner->pages, .limits = *limits};
    weights_lay_out(&self->pass.code, code, self->owner->kernels, memory);
    size_t weight_bytes = memory->used_bytes;
    forward_lay_out(&self->pass, self->owner->options.threads, memory);
    lay_out_steps(self, 0, memory);
    return weight_bytes;
}

void executor_measure(device *owner, const program *code, const step_limits *limits, uint64_t *total_bytes,
                      uint64_t *weight_bytes) {
    executor sketch = {.owner = owner};
    layout counter = {};
    *weight_bytes = lay_out(&sketch, code, limits, &counter);
    *total_bytes = counter.used_bytes;
}

static void keep_logits(const forward *pass, step_command *entry) {
    size_t vocabulary = pass->code.shape.vocabulary;
    VECTOR_RESERVE(&entry->logits, pass->output_count * vocabulary);
    for (size_t row = 0; row < pass->output_count; row++) {
        memcpy(entry->logits.items + row * vocabulary, pass->logits + row * pass->logits_stride,
               vocabulary * sizeof(float));
    }
}

// From any thread.
static void await_steps(executor *self, uint64_t count) {
    pthread_mutex_lock(&self->owner->lock);
    while (self->steps_ended < count) pthread_cond_wait(&self->step_ended, &self->owner->lock);
    pthread_mutex_unlock(&self->owner->lock);
}

// Amends the step's own copy of its sequences.
static void relay_step(const executor *self, const step_command *entry) {
    if (entry->partner) await_steps(entry->partner, entry->partner_steps);
    step_sequence *sequences = (step_sequence *)entry->inputs;
    for (step_sequence *each = sequences; each < sequences + entry->batch.sequence_count; each++) {
        relay slots = {.own = forward_view_slot(&self->pass, each->slot),
                       .drafts = self->drafts,
                       .vocabulary = self->pass.code.shape.vocabulary};
        if (entry->partner) slots.partner = forward_view_slot(&entry->partner->pass, each->partner_slot);
        relay_sequence(&slots, each, (int32_t *)each->tokens);
    }
}

static status run_step(executor *self, step_command *entry, uint64_t command_number) {
    if (self->pass.limits.outputs > 0) relay_step(self, entry);
    forward_begin(&self->pass, &entry->batch, entry->results);
    for (uint32_t i = 0; i < self->pass.code.shape.op_count; i++) {
        TRY(forward_run_op(&self->pass, i));
        const loaded_op *done = &self->pass.code.ops[i];
        if (done->kind != OP_QKV && done->kind != OP_KV) continue;
        pthread_mutex_lock(&self->owner->lock);
        copier_note_progress(self->owner->copies, self, command_number, done->layer + 1);
        pthread_mutex_unlock(&self->owner->lock);
    }
    if (entry->batch.want_logits) keep_logits(&self->pass, entry);
    if (entry->batch.residual) {
        memcpy(entry->taps.items, self->pass.residual,
               sizeof(float) * self->pass.token_count * self->pass.code.shape.hidden);
    }
    return STATUS_OK;
}

static status run_command(executor *self, command *next, uint64_t command_number) {
    if (next->kind == COMMAND_STEP) return run_step(self, (step_command *)next, command_number);
    if (next->kind == COMMAND_SET_SLOT) {
        const slot_command *change = (slot_command *)next;
        forward_set_slot(&self->pass, change->slot, &change->state.settings, change->history,
                         change->history_length);
    } else {
        const page_command *copy = (page_command *)next;
        pool_copy_page(&self->owner->pages, copy->source, copy->target);
    }
    return STATUS_OK;
}

// A command stays in the queue until it has ended.
static void *serve(void *argument) {
    executor *self = argument;
    pthread_mutex_t *lock = &self->owner->lock;
    for (uint64_t command_number = 1;; command_number++) {
        pthread_mutex_lock(lock);
        while (!self->oldest && !self->stopping) pthread_cond_wait(&self->command_queued, lock);
        command *next = self->oldest;
        status result = device_check(self->owner);
        pthread_mutex_unlock(lock);
        if (!next) return NULL;

        if (result == STATUS_OK) result = run_command(self, next, command_number);

        pthread_mutex_lock(lock);
        if (result != STATUS_OK && self->owner->failure == STATUS_OK) {
            self->owner->failure = result;
            snprintf(self->owner->failure_message, STATUS_MESSAGE_BYTES, "%s", status_message());
        }
        self->oldest = next->next;
        bool is_step = next->kind == COMMAND_STEP;
        self->steps_ended += is_step;
        copier_note_progress(self->owner->copies, self, command_number, UINT32_MAX);
        pthread_mutex_unlock(lock);
        if (is_step) {
            pthread_cond_broadcast(&self->step_ended);
            device_wake(self->owner);
        } else {
            free(next);
        }
    }
}

static void enqueue(executor *self, command *entry, command_kind kind) {
    *entry = (command){.kind = kind};
    pthread_mutex_lock(&self->owner->lock);
    *(self->oldest ? &self->newest->next : &self->oldest) = entry;
    self->newest = entry;
    self->command_count++;
    pthread_mutex_unlock(&self->owner->lock);
    pthread_cond_signal(&self->command_queued);
}

uint64_t executor_pending_command(const executor *self) { return self->oldest ? self->command_count : 0; }

status executor_load(device *owner, const program *code, const step_limits *limits, executor **out) {
    uint64_t total_bytes = 0, weight_bytes = 0;
    executor_measure(owner, code, limits, &total_bytes, &weight_bytes);
    layout memory = {};
    TRY(host_map(total_bytes, "the weights and their buffers", &memory.memory));

    executor *self = NEW(executor);
    *self = (executor){.owner = owner, .memory = memory.memory, .memory_bytes = total_bytes};
    lay_out(self, code, limits, &memory);
    self->pass.workers = team_create(owner->options.threads);
    weights_pack(&self->pass.code, code, owner->kernels, self->pass.workers, owner->options.threads);
    pthread_cond_init(&self->command_queued, NULL);
    pthread_cond_init(&self->step_ended, NULL);
    self->thread = host_start_thread("baton-steps", serve, self);
    *out = self;
    return STATUS_OK;
}

void executor_unload(executor *self) {
    // The partner's steps may still read this executor's slots.
    if (self->partner) {
        await_steps(self->partner, self->partner->steps_launched);
        self->partner->partner = NULL;
    }
    pthread_mutex_lock(&self->owner->lock);
    self->stopping = true;
    pthread_mutex_unlock(&self->owner->lock);
    pthread_cond_signal(&self->command_queued);
    pthread_join(self->thread, NULL);
    links_close(&self->pass.links);
    team_destroy(self->pass.workers);
    pthread_cond_destroy(&self->step_ended);
    pthread_cond_destroy(&self->command_queued);
    for (uint32_t i = 0; i < flight_count(self); i++) {
        free(self->steps[i].logits.items);
        free(self->steps[i].taps.items);
    }
    if (self->drafting_memory) host_unmap(self->drafting_memory, self->drafting_bytes);
    host_unmap(self->memory, self->memory_bytes);
    free(self);
}

status executor_join(executor *self, const group_id *id, double timeout_s) {
    const program *shape = &self->pass.code.shape;
    ASSERT(shape->rank < shape->ranks && shape->ranks <= MAX_RANKS && self->pass.links.ranks == 0);
    link_set links = {shape->rank, shape->ranks, .timeout_s = timeout_s};
    TRY(rendezvous_join(self->owner, id, &links));
    self->pass.links = links;
    return STATUS_OK;
}

status executor_start(executor *self) {
    ASSERT(self->pass.code.shape.ranks <= 1 || self->pass.links.ranks > 1);
    const kv_shape *wanted = &self->pass.code.shape.kv, *held = &self->owner->pages.shape;
    ASSERT(held->layers >= wanted->layers && held->kv_heads == wanted->kv_heads);
    ASSERT(held->head_size == wanted->head_size && held->format == wanted->format);
    return STATUS_OK;
}

status executor_pair(executor *self, executor *target) {
    ASSERT(self->steps_launched == 0);
    self->drafts = true;
    self->partner = target;
    target->partner = self;
    layout counter = {};
    lay_out_steps(self, STEPS_IN_FLIGHT, &counter);
    self->drafting_bytes = counter.used_bytes;
    TRY(host_map(self->drafting_bytes, "the draft model's steps", &self->drafting_memory));
    lay_out_steps(self, STEPS_IN_FLIGHT, &(layout){.memory = self->drafting_memory});
    return STATUS_OK;
}

void executor_set_slot(executor *self, uint32_t slot, const sampler *settings, const int32_t *history,
                       uint32_t history_length) {
    const step_limits *limits = &self->pass.limits;
    if (limits->outputs == 0) return;
    ASSERT(slot < limits->sequences && history_length <= limits->context);
    slot_command *change = memory_allocate(1, sizeof *change + history_length * sizeof(int32_t));
    change->slot = slot;
    change->history_length = history_length;
    slot_state_assign(&change->state, settings);
    if (history_length > 0) memcpy(change->history, history, history_length * sizeof(int32_t));
    enqueue(self, &change->header, COMMAND_SET_SLOT);
}

void executor_copy_page(executor *self, uint32_t source, uint32_t target) {
    ASSERT(source < self->owner->pages.page_count && target < self->owner->pages.page_count);
    page_command *copy = NEW(page_command);
    *copy = (page_command){.source = source, .target = target};
    enqueue(self, &copy->header, COMMAND_COPY_PAGE);
}

// Copies `count` 32-bit words to *cursor, and moves it past them. NULL stays NULL.
static const void *copy_words(uint8_t **cursor, const void *words, size_t count) {
    if (!words) return NULL;
    *cursor += count * sizeof(uint32_t);
    return memcpy(*cursor - count * sizeof(uint32_t), words, count * sizeof(uint32_t));
}

// 0 for an operation that has no tap.
static size_t tap_columns(const loaded_op *operation) {
    op_kind kind = operation->kind;
    bool tapped = kind == OP_QKV || kind == OP_ATTENTION_OUT || kind == OP_GATE_UP || kind == OP_DOWN ||
                  kind == OP_ROUTE;
    return tapped ? operation->weights.columns : 0;
}

static void prepare_taps(const loaded_program *code, size_t token_count, step_command *entry) {
    size_t residual_floats = token_count * code->shape.hidden, floats = residual_floats;
    for (uint32_t i = 0; i < code->shape.op_count; i++) floats += token_count * tap_columns(&code->ops[i]);
    VECTOR_RESERVE(&entry->taps, floats);
    entry->batch.residual = memcpy(entry->taps.items, entry->batch.residual, residual_floats * sizeof(float));
    float *next = entry->taps.items + residual_floats;
    for (uint32_t i = 0; i < code->shape.op_count; i++) {
        entry->results.inputs[i] = tap_columns(&code->ops[i]) > 0 ? next : NULL;
        next += token_count * tap_columns(&code->ops[i]);
    }
}

static void copy_step(const executor *self, const step *batch, step_command *entry) {
    const step_limits *limits = &self->pass.limits;
    ASSERT(batch->sequence_count <= limits->sequences);
    step_sequence *sequences = (step_sequence *)entry->inputs;
    uint8_t *cursor = (uint8_t *)(sequences + batch->sequence_count);
    entry->batch = *batch;
    entry->batch.sequences = sequences;
    entry->output_count = 0;
    uint32_t token_count = 0;
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        step_sequence copy = batch->sequences[i];
        uint32_t end = copy.start + copy.token_count, page_count = DIVIDE_UP(end, PAGE_TOKENS);
        token_count += copy.token_count;
        entry->output_count += copy.output_count;
        ASSERT(token_count <= limits->tokens && entry->output_count <= limits->outputs &&
               end <= limits->context);
        ASSERT(copy.token_count > 0 && copy.output_count <= copy.token_count);
        ASSERT(limits->outputs == 0 || copy.slot < limits->sequences);
        ASSERT(copy.unverified <= MIN(copy.start, MAX_DRAFTS));
        for (uint32_t page = 0; page < page_count; page++)
            ASSERT(copy.pages[page] < self->owner->pages.page_count);
        copy.tokens = copy_words(&cursor, copy.tokens, copy.token_count);
        copy.pages = copy_words(&cursor, copy.pages, page_count);
        copy.forced = copy_words(&cursor, copy.forced, copy.output_count);
        copy.masks = copy_words(&cursor, copy.masks, copy.output_count * mask_words(self));
        sequences[i] = copy;
    }
    if (batch->residual) prepare_taps(&self->pass.code, token_count, entry);
}

status executor_launch(executor *self, const step *batch) {
    ASSERT(self->steps_launched - self->steps_polled < flight_count(self));
    step_command *entry = &self->steps[self->steps_launched++ % flight_count(self)];
    copy_step(self, batch, entry);
    entry->partner = step_follows_partner(batch, self->drafts) ? self->partner : NULL;
    if (entry->partner) entry->partner_steps = entry->partner->steps_launched;
    enqueue(self, &entry->header, COMMAND_STEP);
    return STATUS_OK;
}

status executor_poll(executor *self, bool wait, bool *ended, step_result *result) {
    *ended = false;
    if (self->steps_polled == self->steps_launched) return STATUS_OK;
    step_command *entry = &self->steps[self->steps_polled % flight_count(self)];
    if (wait) await_steps(self, self->steps_polled + 1);
    pthread_mutex_lock(&self->owner->lock);
    status health = device_check(self->owner);
    *ended = self->steps_polled < self->steps_ended && health == STATUS_OK;
    pthread_mutex_unlock(&self->owner->lock);
    if (!*ended) return health;
    self->steps_polled++;
    *result = (step_result){
        .output_count = entry->output_count,
        .tokens = entry->results.tokens,
        .fed = entry->results.fed,
        .logprobs = entry->results.logprobs,
        .logits = entry->batch.want_logits ? entry->logits.items : NULL,
        .op_times = entry->batch.want_profile ? entry->results.op_times : NULL,
        .inputs = entry->batch.residual ? (const float *const *)entry->results.inputs : NULL,
        .residual = entry->batch.residual,
    };
    return STATUS_OK;
}

void executor_count_routes(executor *self, uint64_t *counts) {
    const program *shape = &self->pass.code.shape;
    for (size_t i = 0; i < (size_t)shape->kv.layers * shape->experts; i++)
        counts[i] = atomic_load_explicit(&self->pass.experts.counts[i], memory_order_relaxed);
}
