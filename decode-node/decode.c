// The decode scheduler. Every running sequence is in every step, and what is left of the step goes to
// replays, prompt scoring or drafts. The next step is launched before the last is read, unless a grammar
// needs its result or drafts do better to wait for it. When pages run out, the least urgent request is
// pre-empted.
#include "decode-node/decode.h"

#include "common/engine/sharing.h"
#include "common/text/grammar.h"
#include "decode-node/request.h"
#include "decode-node/speculator.h"

// From this size on, one more sequence gains so little that it is not worth the risk of a pre-emption.
enum { LARGE_BATCH = 256, LARGE_BATCH_HEADROOM_PAGES = 16 };

typedef struct {
    VECTOR(step_part) parts;
    uint32_t drafts;
    bool caught_up;       // it replays and scores nothing, so its time says what drafts cost
    int64_t drafting_us;  // spent before its launch
} planned_step;

typedef struct {
    engine_role base;
    VECTOR(uint32_t) free_slots;
    VECTOR(sequence *) batch;             // those that want the next step
    planned_step steps[STEPS_IN_FLIGHT];  // step N is at N % STEPS_IN_FLIGHT
    step_sequence *entries;
    uint32_t *masks;
    uint64_t grammars_asked, grammars_taken;
    speculator speculator;
    bool drafting;  // the drafter is at work on the next step's drafts
    int64_t drafting_since_us;
} decoder;

static decode_request *request_at(const engine_role *self, size_t index) {
    return (decode_request *)self->attempts.items[index];
}

static void start(engine_role *base) {
    decoder *self = (decoder *)base;
    const engine_options *options = &base->engine->options;
    const step_limits *limits = &base->limits;
    ASSERT(limits->tokens >= limits->sequences && limits->outputs >= limits->sequences);
    for (uint32_t slot = limits->sequences; slot-- > 0;) VECTOR_PUSH(&self->free_slots, slot);
    self->entries = NEW_ARRAY(step_sequence, limits->sequences);
    size_t mask_words = DIVIDE_UP(options->vocabulary, 32);
    if (options->hooks.compile_grammar) self->masks = NEW_ARRAY(uint32_t, mask_words * limits->outputs);
    speculator_init(&self->speculator,
                    options->draft ? model_drafter_create(options->draft) : lookup_drafter_create(),
                    options->max_drafts);
    base->hello.max_sequences = limits->sequences;
}

static void stop(engine_role *base) {
    decoder *self = (decoder *)base;
    speculator_free(&self->speculator);
    for (size_t i = 0; i < STEPS_IN_FLIGHT; i++) free(self->steps[i].parts.items);
    free(self->free_slots.items);
    free((void *)self->batch.items);
    free(self->entries);
    free(self->masks);
}

// Sequences that are already here keep pages to grow into, or admitting would soon mean pre-empting. And only
// half of the pool may wait for KV, or a slow prefill pool would idle this one.
static status reserve_pages(const decoder *self, decode_request *fresh) {
    const engine_role *base = &self->base;
    bool large = base->limits.sequences - self->free_slots.count >= LARGE_BATCH;
    uint32_t each_pages = large ? LARGE_BATCH_HEADROOM_PAGES : 1, headroom = 0, awaited = 0;
    for (size_t i = 0; i < base->attempts.count; i++) {
        const decode_request *request = request_at(base, i);
        if (attempt_has_ended(&request->base)) continue;
        awaited += request_awaited_pages(request);
        for (uint32_t j = 0; j < request->sequence_count; j++) {
            uint32_t further = sequence_further_pages(&request->sequences[j]);
            headroom += MIN(further, each_pages);
        }
    }
    uint32_t half = page_pool_size(base->engine->pool) / 2;
    return request_reserve(fresh, headroom, awaited == 0 ? UINT32_MAX : half - MIN(awaited, half));
}

static status check_room(const decoder *self, uint32_t choices, bool has_grammar) {
    if (choices > self->free_slots.count) return fail(STATUS_RESOURCE_EXHAUSTED, "the batch is full");
    // Cancelled requests leave their compilations behind, so the batch alone does not bound these.
    if (has_grammar && self->grammars_asked - self->grammars_taken >= self->base.limits.sequences) {
        return fail(STATUS_RESOURCE_EXHAUSTED, "too many grammars are being compiled");
    }
    return STATUS_OK;
}

static status admit(attempt *fresh, const order_message *order) {
    decoder *self = (decoder *)fresh->owner;
    decode_request *request = (decode_request *)fresh;
    if (order->kind_case != WIRE_ORDER(DECODE)) {
        return fail(STATUS_INVALID_ARGUMENT, "a decode session takes only Decode orders");
    }
    TRY(request_take_order(request, order->decode));
    ProtobufCBinaryData source = order->decode->grammar;
    TRY(check_room(self, request->sequence_count, source.len > 0));
    TRY(reserve_pages(self, request));
    for (uint32_t i = 0; i < request->sequence_count; i++) {
        request->sequences[i].slot = self->free_slots.items[--self->free_slots.count];
        request->sequences[i].has_slot = true;
    }
    if (source.len > 0) {
        const engine_hooks *hooks = &self->base.engine->options.hooks;
        request->grammar_job = ++self->grammars_asked;
        hooks->compile_grammar(hooks->context, request->grammar_job, source.data, source.len);
    }
    return STATUS_OK;
}

static void take_grammar(engine_role *self, uint64_t job, grammar *compiled, const char *error) {
    ((decoder *)self)->grammars_taken++;
    for (size_t i = 0; i < self->attempts.count; i++) {
        decode_request *request = request_at(self, i);
        if (request->grammar_job != job) continue;
        request->grammar_job = 0;
        request->grammar = compiled;
        if (!compiled) attempt_end(&request->base, WIRE_OUTCOME(INVALID), error);
        return;
    }
    grammar_release(compiled);
}

static void amend(attempt *target, const order_message *order) {
    decode_request *request = (decode_request *)target;
    if (order->kind_case != WIRE_ORDER(STOP_CHOICE)) return;
    for (uint32_t i = 0; i < request->sequence_count; i++) {
        request->sequences[i].finished |= request->sequences[i].choice == order->stop_choice;
    }
}

static bool is_busy(const attempt *target) {
    const decode_request *request = (const decode_request *)target;
    for (uint32_t i = 0; i < request->sequence_count; i++) {
        if (request->sequences[i].steps_in_flight > 0) return true;
    }
    return false;
}

static void retire(decoder *self, sequence *target) {
    if (target->has_slot) VECTOR_PUSH(&self->free_slots, target->slot);
    speculator_forget(&self->speculator, target);
    sequence_release(target);
}

static void clear_attempt(attempt *target) {
    decode_request *request = (decode_request *)target;
    for (uint32_t i = 0; i < request->sequence_count; i++)
        retire((decoder *)target->owner, &request->sequences[i]);
    request_clear(request);
}

static void count_holds(const attempt *target, uint32_t *holders) {
    const decode_request *request = (const decode_request *)target;
    for (uint32_t i = 0; i < request->sequence_count; i++)
        sequence_count_holds(&request->sequences[i], holders);
}

static void describe(const engine_role *base, load_message *load) {
    const decoder *self = (const decoder *)base;
    load->sequences = base->limits.sequences - (uint32_t)self->free_slots.count;
    for (size_t i = 0; i < base->attempts.count; i++) {
        const decode_request *request = request_at(base, i);
        for (uint32_t j = 0; j < request->sequence_count; j++) {
            load->backlog_tokens += sequence_backlog_tokens(&request->sequences[j]);
        }
    }
}

// Moves each request on, frees what has finished, and lists the sequences that want a step.
static void tend_requests(decoder *self) {
    engine_role *base = &self->base;
    self->batch.count = 0;
    for (size_t i = 0; i < base->attempts.count; i++) {
        decode_request *request = request_at(base, i);
        request_advance(request);
        if (attempt_has_ended(&request->base)) continue;
        for (uint32_t j = 0; j < request->sequence_count; j++) {
            sequence *each = &request->sequences[j];
            if (each->finished && each->has_slot && each->steps_in_flight == 0) retire(self, each);
            if (request->base.running && sequence_wants_step(each)) VECTOR_PUSH(&self->batch, each);
        }
    }
    role_sweep(base);
    base->engine->streams = (uint32_t)self->batch.count;
}

// Gives each sequence of the batch a page for its next position, and leaves out those for which there is
// none.
static bool grow_batch(decoder *self) {
    size_t wanted = self->batch.count;
    self->batch.count = 0;
    for (size_t i = 0; i < wanted; i++) {
        sequence *each = self->batch.items[i];
        if (sequence_grow(each, each->launched)) self->batch.items[self->batch.count++] = each;
    }
    return self->batch.count == wanted;
}

// Pre-empts the least urgent request, unless pages are about to come free anyway.
static bool preempt(engine_role *self) {
    for (size_t i = 0; i < self->attempts.count; i++) {
        if (attempt_has_ended(self->attempts.items[i])) return false;
    }
    attempt *victim = self->attempts.items[self->attempts.count - 1];
    // The prefill role is writing its pages, and would keep them.
    if (victim->inbound.state == HANDOFF_CLAIMED) return false;
    attempt_end(victim, WIRE_OUTCOME(PREEMPTED), "the KV cache ran out");
    return true;
}

// Returns false if the next step must wait for one in flight.
static bool form_batch(decoder *self) {
    tend_requests(self);
    if (sharing_holds_decode(self->base.engine)) return false;
    if (step_meter_in_flight(&self->base.meter) == 0) {
        while (!grow_batch(self) && preempt(&self->base)) tend_requests(self);
        return true;
    }
    if (step_meter_in_flight(&self->base.meter) == STEPS_IN_FLIGHT) return false;
    for (size_t i = 0; i < self->batch.count; i++) {
        if (sequence_awaits_result(self->batch.items[i])) return false;
    }
    return grow_batch(self);
}

static bool batch_is_caught_up(const decoder *self) {
    for (size_t i = 0; i < self->batch.count; i++) {
        if (!sequence_is_caught_up(self->batch.items[i])) return false;
    }
    return true;
}

// Sets *ready unless the step must wait for its drafts, or for the result that they are to follow.
static status prepare_drafts(decoder *self, bool *ready) {
    engine_role *base = &self->base;
    uint32_t count = (uint32_t)self->batch.count;
    draft_plan plan = {};
    if (!self->drafting && count > 0 && batch_is_caught_up(self)) {
        uint32_t room = MIN(base->limits.tokens, base->limits.outputs) - count;
        bool step_in_flight = step_meter_in_flight(&base->meter) > 0;
        TRY(speculator_plan(&self->speculator, self->batch.items, count, room, step_in_flight, &plan));
        self->drafting_since_us = base->engine->now_us;
    }
    *ready = !plan.waits;
    if (plan.waits || (plan.drafts == 0 && !self->drafting)) return STATUS_OK;
    drafter *source = self->speculator.drafter;
    TRY(source->propose(source, self->batch.items, count, ready));
    self->drafting = !*ready;
    return STATUS_OK;
}

static status launch_step(decoder *self) {
    engine_role *base = &self->base;
    uint32_t count = (uint32_t)self->batch.count;
    step_room room = {base->limits.tokens - count, base->limits.outputs - count, self->masks};
    planned_step *plan = &self->steps[base->meter.launched % STEPS_IN_FLIGHT];
    plan->caught_up = batch_is_caught_up(self);
    plan->drafting_us = base->engine->now_us - self->drafting_since_us;
    plan->drafts = 0;
    for (uint32_t i = 0; i < count; i++) {
        step_part part;
        if (!sequence_join_step(self->batch.items[i], &room, &part, &self->entries[plan->parts.count]))
            continue;
        plan->drafts += part.draft_count;
        VECTOR_PUSH(&plan->parts, part);
    }
    speculator_note_launch(&self->speculator, plan->drafts);
    if (plan->parts.count == 0) return STATUS_OK;
    return role_launch(base, &(step){self->entries, .sequence_count = (uint32_t)plan->parts.count});
}

static status advance(engine_role *base) {
    decoder *self = (decoder *)base;
    while (form_batch(self)) {
        bool ready;
        TRY(prepare_drafts(self, &ready));
        if (!ready || self->batch.count == 0) break;
        TRY(launch_step(self));
        sharing_note_decode_launch(base->engine);
    }
    return STATUS_OK;
}

static void step_ended(engine_role *base, uint64_t number, const step_result *result, int64_t duration_us) {
    decoder *self = (decoder *)base;
    planned_step *plan = &self->steps[number % STEPS_IN_FLIGHT];
    uint32_t row = 0;
    for (size_t i = 0; i < plan->parts.count; i++) {
        const step_part *part = &plan->parts.items[i];
        speculator_learn(&self->speculator, part, sequence_take_result(part, result, row));
        row += part->output_count;
    }
    if (plan->caught_up) {
        speculator_record(&self->speculator, (uint32_t)plan->parts.count, plan->drafts,
                          plan->drafting_us + duration_us);
    }
    plan->parts.count = 0;
}

const role_class decode_role = {
    .kind = ROLE_DECODE,
    .role_bytes = sizeof(decoder),
    .attempt_bytes = sizeof(decode_request),
    ROLE_REQUIRED_METHODS,
    .count_holds = count_holds,
    .take_grammar = take_grammar,
};
