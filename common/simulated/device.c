#include "common/simulated/device.h"

#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/compute/relay.h"

typedef struct {
    sampler settings;
    int32_t stop_tokens[MAX_STOP_TOKENS];
    VECTOR(int32_t) history;
    slot_draws draws;
} slot_state;

typedef struct {
    uint32_t slot;
    slot_state state;
} slot_change;

typedef struct {
    uint32_t source, target;
} page_copy;

// A step with its own copy of everything, and the calls that came before it.
typedef struct {
    VECTOR(slot_change) slot_changes;
    VECTOR(page_copy) page_copies;
    VECTOR(step_sequence) sequences;
    uint32_t output_count;
    int64_t end_us;
} queued_step;

typedef struct {
    VECTOR(int32_t) tokens, fed;
    VECTOR(row_logprobs) logprobs;
} step_outputs;

struct executor {
    device *device;
    model_role role;
    step_limits limits;
    step_costs costs;
    slot_state *slots;
    queued_step next;  // gathers the calls for the next launch
    executor *partner;
    uint32_t flights;  // the length of these two rings
    queued_step queue[DRAFT_STEPS_IN_FLIGHT];
    step_outputs outputs[DRAFT_STEPS_IN_FLIGHT];
    uint64_t launched, run, polled;
    int64_t idle_us;
};

struct device {
    simulated_device_options options;
    uint32_t *kv;  // [pages][PAGE_TOKENS]
    executor *executors[ROLE_COUNT];
    double slowness;
};

device *simulated_device_create(const simulated_device_options *options) {
    device *self = NEW(device);
    *self = (device){.options = *options, .slowness = 1};
    if (!options->timing_only) self->kv = NEW_ARRAY(uint32_t, (size_t)options->pages *PAGE_TOKENS);
    return self;
}

executor *simulated_executor_create(device *owner, model_role role, const step_limits *limits,
                                    step_costs costs) {
    ASSERT(!owner->executors[role]);
    executor *self = owner->executors[role] = NEW(executor);
    *self = (executor){
        .device = owner, .role = role, .limits = *limits, .costs = costs, .flights = STEPS_IN_FLIGHT};
    if (owner->kv) self->slots = NEW_ARRAY(slot_state, limits->sequences);
    return self;
}

static void clear_step(queued_step *queued) {
    for (size_t i = 0; i < queued->slot_changes.count; i++)
        free(queued->slot_changes.items[i].state.history.items);
    for (size_t i = 0; i < queued->sequences.count; i++) {
        const step_sequence *each = &queued->sequences.items[i];
        free((void *)each->tokens);
        free((void *)each->pages);
        free((void *)each->forced);
        free((void *)each->masks);
    }
    free(queued->slot_changes.items);
    free(queued->page_copies.items);
    free(queued->sequences.items);
    *queued = (queued_step){};
}

static void destroy_executor(executor *self) {
    if (self->partner) self->partner->partner = NULL;
    clear_step(&self->next);
    for (size_t i = 0; i < self->flights; i++) {
        clear_step(&self->queue[i]);
        free(self->outputs[i].tokens.items);
        free(self->outputs[i].fed.items);
        free(self->outputs[i].logprobs.items);
    }
    for (uint32_t i = 0; self->slots && i < self->limits.sequences; i++) free(self->slots[i].history.items);
    free(self->slots);
    free(self);
}

void simulated_device_destroy(device *self) {
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (self->executors[role]) destroy_executor(self->executors[role]);
    }
    free(self->kv);
    free(self);
}

void simulated_device_slow_down(device *self, double factor) { self->slowness = factor; }
const simulated_clock *simulated_device_clock(const device *self) { return &self->options.clock; }
int64_t simulated_executor_idle_us(const executor *self) { return self->idle_us; }

static uint32_t *kv_at(const device *self, uint32_t page) {
    ASSERT(page < self->options.pages);
    return self->kv + ((size_t)page * PAGE_TOKENS);
}

static void draw_row(const executor *self, const step_sequence *entry, uint32_t row, uint64_t context,
                     step_outputs *outputs) {
    const simulated_model *model = &self->device->options.model;
    slot_state *slot = &self->slots[entry->slot];
    slot->settings.stop_tokens = slot->stop_tokens;
    const uint32_t *mask =
        entry->masks ? entry->masks + ((size_t)row * DIVIDE_UP(model->vocabulary, 32)) : NULL;
    int32_t token = entry->forced ? entry->forced[row] : -1;
    if (token < 0) {
        token = simulated_draw(model, context, &slot->settings, slot->history.items,
                               (uint32_t)slot->history.count, mask);
    }
    row_logprobs scores = {.logprob = simulated_logprob(context, token)};
    for (uint32_t i = 0; i < slot->settings.top_logprobs; i++) {
        scores.top_tokens[i] = (int32_t)((token + i) % model->vocabulary);
        scores.top_logprobs[i] = scores.logprob - (float)i;
    }
    uint32_t position = (uint32_t)slot->history.count;
    slot_draws_record(&slot->draws, position, entry->output_count - 1 - row, token);
    VECTOR_PUSH(&outputs->fed, slot->history.items[position - 1]);
    VECTOR_PUSH(&outputs->tokens, token);
    VECTOR_PUSH(&outputs->logprobs, scores);
}

static bool drafts(const executor *self) { return self->flights == DRAFT_STEPS_IN_FLIGHT; }

static slot_view view_slot(const executor *self, uint32_t slot) {
    return self ? (slot_view){&self->slots[slot].draws, self->slots[slot].history.items} : (slot_view){};
}

static void run_sequence(const executor *self, step_sequence *entry, step_outputs *outputs) {
    const simulated_model *model = &self->device->options.model;
    slot_state *slot = self->role == ROLE_DECODE ? &self->slots[entry->slot] : NULL;
    if (slot) {
        relay slots = {view_slot(self, entry->slot), view_slot(self->partner, entry->partner_slot),
                       drafts(self), model->vocabulary};
        relay_sequence(&slots, entry, (int32_t *)entry->tokens);
        ASSERT(entry->start <= slot->history.count);
        slot->history.count = entry->start;
    }
    uint64_t context = 0;
    uint32_t end = entry->start + entry->token_count, first_output = end - entry->output_count;
    for (uint32_t position = 0; position < end; position++) {
        uint32_t *kv = kv_at(self->device, entry->pages[position / PAGE_TOKENS]) + (position % PAGE_TOKENS);
        if (position >= entry->start) {
            int32_t token = entry->tokens[position - entry->start];
            ASSERT((uint32_t)token < model->vocabulary);
            if (slot) VECTOR_PUSH(&slot->history, token);
            *kv = simulated_kv(model, self->role, context, token);
        }
        context = simulated_attend(context, *kv);
        if (position >= first_output) draw_row(self, entry, position - first_output, context, outputs);
    }
}

static void run_step(executor *self, queued_step *queued, step_outputs *outputs) {
    for (size_t i = 0; i < queued->slot_changes.count; i++) {
        slot_change *change = &queued->slot_changes.items[i];
        free(self->slots[change->slot].history.items);
        self->slots[change->slot] = change->state;
    }
    queued->slot_changes.count = 0;
    for (size_t i = 0; i < queued->page_copies.count; i++) {
        page_copy copy = queued->page_copies.items[i];
        memcpy(kv_at(self->device, copy.target), kv_at(self->device, copy.source),
               PAGE_TOKENS * sizeof(uint32_t));
    }
    outputs->tokens.count = outputs->fed.count = outputs->logprobs.count = 0;
    for (size_t i = 0; i < queued->sequences.count; i++)
        run_sequence(self, &queued->sequences.items[i], outputs);
    while (outputs->tokens.count < queued->output_count) {
        uint64_t arbitrary = mix64((self->run << 16) + outputs->tokens.count);
        VECTOR_PUSH(&outputs->tokens, (int32_t)(arbitrary % self->device->options.model.vocabulary));
    }
    clear_step(queued);
}

// When the oldest step that has not run ends. `self` may be NULL.
static int64_t next_end_us(const executor *self) {
    return self && self->run < self->launched ? self->queue[self->run % self->flights].end_us : INT64_MAX;
}

// Runs the steps that have ended by now, those of a partner included, in the order of their ends.
static void catch_up(device *self) {
    executor *decoder = self->executors[ROLE_DECODE];
    if (decoder && drafts(decoder) && decoder->partner) self = decoder->partner->device;
    decoder = self->executors[ROLE_DECODE];
    executor *all[] = {decoder, self->executors[ROLE_PREFILL], decoder ? decoder->partner : NULL};
    for (;;) {
        executor *first = all[0];
        for (size_t i = 1; i < COUNT_OF(all); i++) {
            if (next_end_us(all[i]) < next_end_us(first)) first = all[i];
        }
        if (next_end_us(first) > *self->options.clock.now_us) return;
        run_step(first, &first->queue[first->run % first->flights],
                 &first->outputs[first->run % first->flights]);
        first->run++;
    }
}

uint32_t *simulated_device_page(device *self, uint32_t page) {
    if (!self->kv) return NULL;
    catch_up(self);
    return kv_at(self, page);
}

static status pair(executor *self, executor *target) {
    self->flights = DRAFT_STEPS_IN_FLIGHT;
    self->partner = target;
    target->partner = self;
    return STATUS_OK;
}

static void set_slot(executor *self, uint32_t slot, const sampler *settings, const int32_t *history,
                     uint32_t history_length) {
    ASSERT(slot < self->limits.sequences && settings->stop_token_count <= MAX_STOP_TOKENS);
    if (!self->device->kv) return;
    slot_change change = {slot, {.settings = *settings, .draws.tokens = {TOKEN_LAST_DRAWN}}};
    for (uint32_t i = 0; i < settings->stop_token_count; i++)
        change.state.stop_tokens[i] = settings->stop_tokens[i];
    for (uint32_t i = 0; i < history_length; i++) VECTOR_PUSH(&change.state.history, history[i]);
    VECTOR_PUSH(&self->next.slot_changes, change);
}

static void copy_page(executor *self, uint32_t source, uint32_t target) {
    if (self->device->kv) VECTOR_PUSH(&self->next.page_copies, (page_copy){source, target});
}

static step_sequence copy_sequence(const executor *self, step_sequence entry) {
    size_t mask_words = DIVIDE_UP(self->device->options.model.vocabulary, 32);
    entry.tokens = memory_copy(entry.tokens, entry.token_count * sizeof(int32_t));
    entry.pages =
        memory_copy(entry.pages, DIVIDE_UP(entry.start + entry.token_count, PAGE_TOKENS) * sizeof(uint32_t));
    if (entry.forced) entry.forced = memory_copy(entry.forced, entry.output_count * sizeof(int32_t));
    if (entry.masks)
        entry.masks = memory_copy(entry.masks, entry.output_count * mask_words * sizeof(uint32_t));
    return entry;
}

static int64_t step_end_us(const executor *self, double duration_us) {
    const simulated_device_options *options = &self->device->options;
    const executor *other = self->device->executors[self->role == ROLE_PREFILL ? ROLE_DECODE : ROLE_PREFILL];
    int64_t start_us = MAX(self->idle_us, *options->clock.now_us);
    double sharing = options->sharing_slowness[self->role];
    if (other && other->idle_us > *options->clock.now_us) {
        if (sharing > 0) return start_us + 1 + (int64_t)(duration_us * sharing);
        start_us = MAX(start_us, other->idle_us);
    }
    return start_us + 1 + (int64_t)duration_us;
}

double expert_share_read(const expert_costs *costs, double tokens) {
    double chosen = 1 - pow(1 - costs->chosen_share, tokens);
    return fmin(1, chosen + costs->skew * sqrt(chosen * (1 - chosen)));
}

static status launch(executor *self, const step *batch) {
    device *owner = self->device;
    ASSERT(self->launched - self->polled < self->flights);
    ASSERT(batch->sequence_count > 0 && batch->sequence_count <= self->limits.sequences);
    uint32_t tokens = 0;
    double duration_us = self->costs.step_us;
    for (const step_sequence *each = batch->sequences; each < batch->sequences + batch->sequence_count;
         each++) {
        double start = each->start, count = each->token_count;
        ASSERT(count >= 1 && each->output_count <= count && start + count <= self->limits.context);
        tokens += each->token_count;
        self->next.output_count += each->output_count;
        duration_us += (count * self->costs.token_us) + ((start + count) * self->costs.position_us) +
                       (count * (start + (count + 1) / 2) * self->costs.pair_us);
        if (owner->kv) VECTOR_PUSH(&self->next.sequences, copy_sequence(self, *each));
    }
    ASSERT(tokens <= self->limits.tokens && self->next.output_count <= self->limits.outputs);
    duration_us += self->costs.experts.read_us * expert_share_read(&self->costs.experts, tokens);

    const simulated_clock *clock = &owner->options.clock;
    if (self->partner && step_follows_partner(batch, drafts(self)))
        self->idle_us = MAX(self->idle_us, self->partner->idle_us);
    self->next.end_us = self->idle_us = step_end_us(self, duration_us * owner->slowness);
    self->queue[self->launched++ % self->flights] = self->next;
    self->next = (queued_step){};
    clock->wake_at(clock->context, self->idle_us);
    return STATUS_OK;
}

static status poll_step(executor *self, bool wait, bool *ended, step_result *result) {
    ASSERT(!wait && self->polled < self->launched);
    catch_up(self->device);
    *ended = self->polled < self->run;
    if (!*ended) return STATUS_OK;
    const step_outputs *outputs = &self->outputs[self->polled++ % self->flights];
    *result = (step_result){.output_count = (uint32_t)outputs->tokens.count,
                            .tokens = outputs->tokens.items,
                            .fed = outputs->fed.items,
                            .logprobs = outputs->logprobs.items};
    return STATUS_OK;
}

const backend simulated_backend = {.name = "simulated",
                                   .pair = pair,
                                   .set_slot = set_slot,
                                   .copy_page = copy_page,
                                   .launch = launch,
                                   .poll = poll_step};
