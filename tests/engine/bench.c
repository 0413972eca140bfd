#include "tests/engine/bench.h"

#include <stdio.h>
#include <string.h>

#include "decode-node/decode.h"
#include "prefill-node/prefill.h"

enum { RETRY_US = 2000, FETCH_WAIT_MS = 100, PAGE_BYTES = 1000, PATIENCE_US = 600 * 1000 * 1000 };

static const hello_message plain_hello = WIRE_INIT(HELLO);

static uint32_t or_default(uint32_t value, uint32_t fallback) { return value ? value : fallback; }

static void wake_at(void *context, int64_t time_us) { VECTOR_PUSH(&((node *)context)->wakes, time_us); }

static piece_route route(void *context, void *from, void *to, uint64_t bytes) {
    (void)from, (void)to;
    bench *self = context;
    piece_route way = {.sending_us = (int64_t)bytes / 100, .latency_us = 20};
    if (self->faults == 0) return way;
    self->faults--;
    way.fate = self->fate;
    return way;
}

static void take_cache_events(bench_link *link, const cache_events_message *cache) {
    for (size_t i = 0; i < cache->n_hints; i++) {
        size_t known = 0;
        while (known < link->hints.count && link->hints.items[known] != cache->hints[i]) known++;
        if (known == link->hints.count) {
            VECTOR_PUSH(&link->hints, cache->hints[i]);
            VECTOR_PUSH(&link->tiers, WIRE_TIER(NONE));
        }
        link->cached_pages[link->tiers.items[known]]--;
        link->tiers.items[known] = cache->tiers.data[i];
        link->cached_pages[link->tiers.items[known]]++;
    }
}

static void take_tokens(const bench *self, call *target, const tokens_message *tokens) {
    assert_int_equal(tokens->first_number, target->output[tokens->choice].count);
    assert_int_equal(target->finish[tokens->choice], WIRE_FINISH(NONE));
    for (size_t i = 0; i < tokens->n_ids; i++) {
        VECTOR_PUSH(&target->output[tokens->choice], tokens->ids[i]);
        if (tokens->choice != 0 || !target->logprobs) continue;
        VECTOR_PUSH(&target->scores, tokens->scores->logprobs[i]);
        assert_int_equal(tokens->scores->top_ids[i * target->settings.top_logprobs], tokens->ids[i]);
    }
    target->finish[tokens->choice] = tokens->finish;
    if (target->first_token_us == 0) target->first_token_us = target->last_token_us = self->now_us;
    target->longest_gap_us = MAX(target->longest_gap_us, self->now_us - target->last_token_us);
    target->last_token_us = self->now_us;
}

static void take_prompt_scores(call *target, const prompt_scores_message *piece) {
    if (piece->first_position == 1) target->prompt_scores.count = 0;
    assert_int_equal(piece->first_position, target->prompt_scores.count + 1);
    for (size_t i = 0; i < piece->scores->n_logprobs; i++)
        VECTOR_PUSH(&target->prompt_scores, piece->scores->logprobs[i]);
}

static void take_ended(call *target, const bench_link *link, const ended_message *ended) {
    bool decodes = link == &link->node->links[ROLE_DECODE];
    if (link->node == target->peer) {
        target->needs_skip = ended->outcome != WIRE_OUTCOME(DONE);
    } else if (!decodes && ended->outcome == WIRE_OUTCOME(DONE)) {
        target->cached_tokens = ended->cached_tokens;
        target->sent_bytes = ended->sent_bytes;
    } else {
        target->outcome = ended->outcome;
        snprintf(target->message, sizeof target->message, "%s", ended->message);
        target->preemptions += ended->outcome == WIRE_OUTCOME(PREEMPTED);
        target->refusals += ended->outcome == WIRE_OUTCOME(FULL);
        target->needs_retry = ended->outcome == WIRE_OUTCOME(FULL) ||
                              ended->outcome == WIRE_OUTCOME(PREEMPTED) ||
                              ended->outcome == WIRE_OUTCOME(TRANSFER_FAILED);
        if (!target->needs_retry) target->stage = CALL_OVER;
    }
}

static void take_reserved(call *target, const bench_link *link, const reserved_message *reserved) {
    if (link == &link->node->links[ROLE_PREFILL]) {
        memcpy(&target->fetch_ticket, reserved->ticket.data, sizeof target->fetch_ticket);
        target->fetch_first_page = reserved->cached_pages;
        target->needs_share = true;
        return;
    }
    target->stage = CALL_RUNNING;
    target->decode_hits = reserved->cached_pages;
    target->needs_prefill = reserved->ticket.len > 0;
    if (target->needs_prefill) memcpy(&target->ticket, reserved->ticket.data, sizeof target->ticket);
}

static void take_report(void *peer, const report_message *report) {
    bench_link *link = peer;
    const bench *self = link->node->bench;
    link->load = *report->load;
    if (report->cache) take_cache_events(link, report->cache);
    for (size_t i = 0; i < report->n_events; i++) {
        const event_message *event = report->events[i];
        for (size_t j = 0; j < self->calls.count; j++) {
            call *target = self->calls.items[j];
            if (target->attempt != event->attempt) continue;
            if (event->kind_case == WIRE_EVENT(RESERVED)) take_reserved(target, link, event->reserved);
            if (event->kind_case == WIRE_EVENT(TOKENS)) take_tokens(self, target, event->tokens);
            if (event->kind_case == WIRE_EVENT(PROMPT_SCORES))
                take_prompt_scores(target, event->prompt_scores);
            if (event->kind_case == WIRE_EVENT(ENDED)) take_ended(target, link, event->ended);
        }
    }
}

static void hang_up(void *peer, const char *reason) {
    (void)reason;
    bench_link *link = peer;
    link->session = NULL;
    link->hung_up = true;
}

static device *create_device(node *owner, uint32_t pages, uint64_t weights) {
    simulated_device_options options = {
        .clock = {&owner->bench->now_us, wake_at, owner}, .model = owner->bench->model, .pages = pages};
    options.model.weights = weights;
    return simulated_device_create(&options);
}

static void add_decode_role(node *target, const bench_options *options, engine_options *wanted) {
    uint32_t batch = or_default(options->batch, 32);
    step_limits limits = {batch, batch + 48, batch + 32, BENCH_CONTEXT};
    step_costs costs = options->decode_costs.step_us > 0 ? options->decode_costs
                                                         : (step_costs){.step_us = 1000, .token_us = 10};
    executor *runner = simulated_executor_create(target->device, ROLE_DECODE, &limits, costs);
    wanted->roles[ROLE_DECODE] = (role_options){&decode_role, runner, limits, &plain_hello};
    if (!options->draft_model) return;
    step_limits small = {4, 4 * DRAFT_TOKENS_PER_SEQUENCE, 4, 600};
    target->draft_device = create_device(target, 24, 1);
    executor *drafter = simulated_executor_create(
        target->draft_device, ROLE_DECODE, &small,
        (step_costs){.step_us = or_default(options->draft_step_us, 80), .token_us = 1});
    assert_int_equal(simulated_backend.pair(drafter, runner), STATUS_OK);
    target->draft = (draft_model){
        &simulated_backend, drafter, small, 24, BENCH_VOCABULARY, !options->drafts_pass_the_host};
    wanted->draft = &target->draft;
}

static void add_prefill_role(node *target, const bench_options *options, engine_options *wanted) {
    step_limits limits = {8, or_default(options->step_tokens, 200), 0, BENCH_CONTEXT};
    executor *runner = simulated_executor_create(target->device, ROLE_PREFILL, &limits,
                                                 (step_costs){.step_us = 200, .token_us = 12});
    wanted->roles[ROLE_PREFILL] = (role_options){&prefill_role, runner, limits, &plain_hello};
    wanted->host_pages = options->host_pages;
    wanted->host_stride_bytes = SIMULATED_HOST_STRIDE_BYTES;
    wanted->host_memory = target->host_memory =
        memory_allocate(options->host_pages + 1, SIMULATED_HOST_STRIDE_BYTES);
}

static void open_session(node *target, model_role kind) {
    open_message open = WIRE_INIT(OPEN);
    open.protocol_version = WORKER_PROTOCOL_VERSION;
    open.role = kind == ROLE_PREFILL ? WIRE_ROLE(PREFILL) : WIRE_ROLE(DECODE);
    orders_message first = WIRE_INIT(ORDERS);
    first.open = &open;
    bench_link *link = &target->links[kind];
    link->node = target;
    assert_int_equal(engine_open_session(target->engine, &first, link, target->bench->now_us, &link->session),
                     STATUS_OK);
}

static node *add_node(bench *self, const bench_options *options, bool prefills, bool decodes) {
    node *target = &self->nodes[self->node_count++];
    uint32_t pages = or_default(decodes ? options->decode_pages : options->prefill_pages, 256);
    target->bench = self;
    target->device = create_device(target, pages, 0);
    target->port = simulated_port_open(self->network, target->device);
    engine_options wanted = {.backend = &simulated_backend,
                             .transport = &simulated_transport,
                             .port = target->port,
                             .pages = pages,
                             .vocabulary = BENCH_VOCABULARY,
                             .hooks = {.report = take_report, .hang_up = hang_up},
                             .shared_step_tokens = options->shared_step_tokens,
                             .max_drafts = options->max_drafts};
    if (prefills) add_prefill_role(target, options, &wanted);
    if (decodes) add_decode_role(target, options, &wanted);
    target->engine = engine_create(&wanted);
    if (prefills) open_session(target, ROLE_PREFILL);
    if (decodes) open_session(target, ROLE_DECODE);
    return target;
}

bench *bench_create(bench_options options) {
    bench *self = NEW(bench);
    self->now_us = 1;
    self->model = (simulated_model){.vocabulary = BENCH_VOCABULARY, .predictability = options.predictability};
    self->network = simulated_network_create(&(simulated_network_options){PAGE_BYTES, route, self});
    self->decoder = add_node(self, &options, options.one_engine, true);
    self->prefiller = options.one_engine ? self->decoder : add_node(self, &options, true, false);
    if (options.second_prefiller) self->second_prefiller = add_node(self, &options, true, false);
    return self;
}

static void destroy_node(node *target) {
    engine_status left = engine_describe(target->engine, target->bench->now_us);
    assert_int_equal(left.pages_in_use, 0);
    assert_int_equal(left.attempts, 0);
    simulated_transport.close(target->port);
    engine_destroy(target->engine);
    simulated_device_destroy(target->device);
    if (target->draft_device) simulated_device_destroy(target->draft_device);
    for (model_role kind = 0; kind < ROLE_COUNT; kind++) {
        free(target->links[kind].hints.items);
        free(target->links[kind].tiers.items);
    }
    free(target->wakes.items);
    free(target->host_memory);
}

void bench_destroy(bench *self) {
    for (size_t i = 0; i < self->node_count; i++) destroy_node(&self->nodes[i]);
    for (size_t i = 0; i < self->calls.count; i++) {
        call *each = self->calls.items[i];
        for (size_t choice = 0; choice < BENCH_MAX_CHOICES; choice++) free(each->output[choice].items);
        free(each->prompt.items);
        free(each->scores.items);
        free(each->prompt_scores.items);
        free(each);
    }
    simulated_network_destroy(self->network);
    free((void *)self->calls.items);
    free(self);
}

call *bench_call(bench *self, uint64_t text, uint32_t prompt_length, uint32_t max_tokens) {
    call *fresh = NEW(call);
    *fresh = (call){.settings = {.seed = self->calls.count,
                                 .temperature = 1,
                                 .top_p = 1,
                                 .repetition_penalty = 1,
                                 .top_logprobs = 2},
                    .boundary = MAX(prompt_length, 1) - 1,
                    .choices = 1,
                    .max_tokens = max_tokens,
                    .prefiller = self->prefiller,
                    .start_us = self->now_us};
    uint64_t state = mix64(text);
    for (uint32_t i = 0; i < prompt_length; i++)
        VECTOR_PUSH(&fresh->prompt, (int32_t)(random_next(&state) % BENCH_VOCABULARY));
    VECTOR_PUSH(&self->calls, fresh);
    return fresh;
}

void bench_send(node *target, model_role kind, order_message *order) {
    orders_message orders = WIRE_INIT(ORDERS);
    orders.orders = &order;
    orders.n_orders = order != NULL;
    if (target->links[kind].session)
        engine_receive(target->links[kind].session, &orders, target->bench->now_us);
    target->next_us = target->bench->now_us;
}

static order_message order_for(const call *target, Baton__Worker__V1__Order__KindCase kind) {
    order_message order = WIRE_INIT(ORDER);
    order.attempt = target->attempt;
    order.kind_case = kind;
    return order;
}

// The caller frees the keys.
static prompt_message prompt_of(const call *target) {
    size_t whole = target->boundary / PAGE_TOKENS;
    page_key *keys = NEW_ARRAY(page_key, whole + 1);
    page_key_chain(&(page_key){}, target->prompt.items, whole, keys);
    prompt_message prompt = WIRE_INIT(PROMPT);
    prompt.tokens = target->prompt.items;
    prompt.n_tokens = target->prompt.count;
    prompt.boundary = target->boundary;
    prompt.page_keys = (ProtobufCBinaryData){whole * sizeof *keys, (uint8_t *)keys};
    return prompt;
}

static urgency_message urgency_of(const bench *self, const call *target) {
    urgency_message urgency = WIRE_INIT(URGENCY);
    urgency.priority = target->priority;
    urgency.age_us = (uint64_t)(self->now_us - target->start_us);
    return urgency;
}

static sampling_message sampling_of(const sampler *settings) {
    sampling_message sampling = WIRE_INIT(SAMPLING);
    sampling.seed = settings->seed;
    sampling.temperature = settings->temperature;
    sampling.top_p = settings->top_p;
    sampling.repetition_penalty = settings->repetition_penalty;
    return sampling;
}

static void send_decode(bench *self, call *target) {
    choice_message choices[BENCH_MAX_CHOICES], *listed[BENCH_MAX_CHOICES];
    prompt_message prompt = prompt_of(target);
    urgency_message urgency = urgency_of(self, target);
    sampling_message sampling = sampling_of(&target->settings);
    decode_message decode = {PROTOBUF_C_MESSAGE_INIT(&baton__worker__v1__decode__descriptor),
                             .prompt = &prompt,
                             .urgency = &urgency,
                             .choices = listed,
                             .sampling = &sampling,
                             .max_tokens = target->max_tokens,
                             .min_tokens = target->min_tokens,
                             .n_stop_tokens = target->settings.stop_token_count,
                             .stop_tokens = (int32_t *)target->settings.stop_tokens,
                             .logprobs = target->logprobs,
                             .top_logprobs = target->settings.top_logprobs,
                             .score_prompt = target->score_prompt};
    for (uint32_t i = 0; i < target->choices; i++) {
        choices[i] = (choice_message)WIRE_INIT(CHOICE);
        choices[i].index = i;
        choices[i].received = target->output[i].items;
        choices[i].n_received = target->output[i].count;
        if (target->finish[i] == WIRE_FINISH(NONE)) listed[decode.n_choices++] = &choices[i];
    }
    target->attempt = ++self->attempt_count;
    target->attempts++;
    target->stage = CALL_RESERVING;
    order_message order = order_for(target, WIRE_ORDER(DECODE));
    order.decode = &decode;
    bench_send(self->decoder, ROLE_DECODE, &order);
    free(prompt.page_keys.data);
}

static destination_message destination_of(const node *receiver, kv_ticket *ticket, uint32_t first_page) {
    kv_address address = simulated_transport.address(receiver->port);
    destination_message destination = WIRE_INIT(DESTINATION);
    destination.transfer_address = (ProtobufCBinaryData){address.length, (uint8_t *)address.bytes};
    destination.ticket = (ProtobufCBinaryData){sizeof *ticket, (uint8_t *)ticket};
    destination.first_page = first_page;
    return destination;
}

static void send_prefill(bench *self, call *target) {
    prompt_message prompt = prompt_of(target);
    urgency_message urgency = urgency_of(self, target);
    destination_message destination = destination_of(self->decoder, &target->ticket, target->decode_hits);
    prefill_message prefill = WIRE_INIT(PREFILL);
    prefill.prompt = &prompt;
    prefill.urgency = &urgency;
    prefill.destination = &destination;
    prefill.fetch_pages = target->peer ? target->boundary / PAGE_TOKENS : 0;
    prefill.fetch_wait_ms = FETCH_WAIT_MS;
    order_message order = order_for(target, WIRE_ORDER(PREFILL));
    order.prefill = &prefill;
    bench_send(target->prefiller, ROLE_PREFILL, &order);
    free(prompt.page_keys.data);
}

static void send_share(call *target) {
    destination_message destination =
        destination_of(target->prefiller, &target->fetch_ticket, target->fetch_first_page);
    share_message share = WIRE_INIT(SHARE);
    share.page_keys = prompt_of(target).page_keys;
    share.destination = &destination;
    order_message order = order_for(target, WIRE_ORDER(SHARE));
    order.share = &share;
    bench_send(target->peer, ROLE_PREFILL, &order);
    free(share.page_keys.data);
}

void bench_cancel(bench *self, call *target) {
    order_message order = order_for(target, WIRE_ORDER(CANCEL));
    bench_send(self->decoder, ROLE_DECODE, &order);
    bench_send(target->prefiller, ROLE_PREFILL, &order);
    if (target->peer) bench_send(target->peer, ROLE_PREFILL, &order);
    target->needs_prefill = target->needs_share = target->needs_skip = target->needs_retry = false;
    target->attempt = 0;
    target->stage = CALL_OVER;
}

static void act_on(bench *self, call *target) {
    if (target->needs_retry) {
        bench_cancel(self, target);
        target->stage = CALL_WAITING;
        target->retry_us = self->now_us + RETRY_US;
    }
    if (target->stage == CALL_WAITING && self->now_us >= MAX(target->start_us, target->retry_us))
        send_decode(self, target);
    if (target->needs_prefill) send_prefill(self, target);
    if (target->needs_share) send_share(target);
    order_message skip = order_for(target, WIRE_ORDER(SKIP_FETCH));
    if (target->needs_skip) bench_send(target->prefiller, ROLE_PREFILL, &skip);
    target->needs_prefill = target->needs_share = target->needs_skip = false;
}

static int64_t next_turn_us(const node *target) {
    int64_t time_us = target->next_us;
    for (size_t i = 0; i < target->wakes.count; i++) time_us = MIN(time_us, target->wakes.items[i]);
    return time_us;
}

static void run_node(node *target) {
    int64_t now_us = target->bench->now_us;
    size_t kept = 0;
    for (size_t i = 0; i < target->wakes.count; i++) {
        if (target->wakes.items[i] > now_us) target->wakes.items[kept++] = target->wakes.items[i];
    }
    target->wakes.count = kept;
    assert_int_equal(engine_run(target->engine, now_us, &target->next_us), STATUS_OK);
    assert_true(target->next_us > now_us);
    engine_check_pages(target->engine);
}

static void send_heartbeats(bench *self) {
    self->heartbeat_us = self->now_us + HEARTBEAT_US;
    for (size_t i = 0; i < self->node_count && !self->silent; i++) {
        for (model_role kind = 0; kind < ROLE_COUNT; kind++) bench_send(&self->nodes[i], kind, NULL);
    }
}

void bench_step(bench *self) {
    int64_t next_us = self->heartbeat_us;
    for (size_t i = 0; i < self->calls.count; i++) {
        call *each = self->calls.items[i];
        act_on(self, each);
        if (each->stage == CALL_WAITING) next_us = MIN(next_us, MAX(each->start_us, each->retry_us));
    }
    for (size_t i = 0; i < self->node_count; i++) next_us = MIN(next_us, next_turn_us(&self->nodes[i]));
    self->now_us = MAX(self->now_us, next_us);
    assert_true(self->now_us < PATIENCE_US);
    if (self->now_us >= self->heartbeat_us) send_heartbeats(self);
    for (size_t i = 0; i < self->node_count; i++) {
        if (next_turn_us(&self->nodes[i]) <= self->now_us) run_node(&self->nodes[i]);
    }
}

void bench_run_for(bench *self, int64_t duration_us) {
    for (int64_t end_us = self->now_us + duration_us; self->now_us < end_us;) bench_step(self);
}

static bool is_finished(const bench *self) {
    for (size_t i = 0; i < self->calls.count; i++) {
        if (self->calls.items[i]->stage != CALL_OVER) return false;
    }
    for (size_t i = 0; i < self->node_count; i++) {
        engine_status now = engine_describe(self->nodes[i].engine, self->now_us);
        if (now.attempts > 0 || now.pages_in_use > 0) return false;
    }
    return true;
}

void bench_finish(bench *self) {
    while (!is_finished(self)) bench_step(self);
}

void assert_exact(const bench *self, const call *target) {
    assert_int_equal(target->outcome, WIRE_OUTCOME(DONE));
    size_t length = target->prompt.count;
    int32_t *tokens = NEW_ARRAY(int32_t, length + target->max_tokens);
    float *logprobs = NEW_ARRAY(float, length + target->max_tokens);
    memcpy(tokens, target->prompt.items, length * sizeof *tokens);
    sampler settings = target->settings;
    settings.prompt_length = (uint32_t)length;
    settings.min_position = (uint32_t)length + target->min_tokens;
    for (settings.choice = target->choices; settings.choice-- > 0;) {
        uint32_t count = simulated_generate(&self->model, &settings, target->boundary, target->max_tokens,
                                            tokens, logprobs);
        assert_int_equal(target->output[settings.choice].count, count);
        if (count > 0)
            assert_memory_equal(target->output[settings.choice].items, tokens + length,
                                count * sizeof *tokens);
    }
    assert_int_equal(target->scores.count, target->logprobs ? target->output[0].count : 0);
    assert_int_equal(target->prompt_scores.count, target->score_prompt ? length - 1 : 0);
    for (size_t i = 0; i < target->scores.count; i++)
        assert_true(target->scores.items[i] == logprobs[length + i]);
    for (size_t i = 0; i < target->prompt_scores.count; i++)
        assert_true(target->prompt_scores.items[i] == logprobs[1 + i]);
    free(tokens);
    free(logprobs);
}

const role_counters *bench_counters(const bench *self, model_role kind) {
    return engine_counters(kind == ROLE_DECODE ? self->decoder->engine : self->prefiller->engine, kind);
}
