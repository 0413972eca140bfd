#include "common/ranks/steps.h"

// Begins each message.
typedef struct {
    uint32_t role;
    union {
        struct {
            uint32_t slot, history_length;
        };
        struct {
            uint32_t source_page, target_page;
        };
        uint32_t sequence_count;
        uint32_t tokens_digest;
    };
} call_header;

// Followed by the tokens, the pages that were not kept, the forced tokens and the masks.
typedef struct {
    uint32_t slot, start, token_count, output_count, unverified;
    uint32_t kept_pages, forced_rows, masked_rows;
} sequence_header;

static uint32_t page_count(uint32_t start, uint32_t token_count) {
    return DIVIDE_UP(start + token_count, PAGE_TOKENS);
}

static size_t mask_words(const step_mirror *self, uint32_t rows) {
    return (size_t)rows * DIVIDE_UP(self->vocabulary, 32);
}

static page_table *table_at(step_mirror *self, uint32_t index) {
    while (self->tables.count <= index) VECTOR_PUSH(&self->tables, (page_table){});
    return &self->tables.items[index];
}

static void table_replace_tail(page_table *self, uint32_t kept, const uint32_t *tail, uint32_t tail_count) {
    self->count = kept;
    for (uint32_t i = 0; i < tail_count; i++) VECTOR_PUSH(self, tail[i]);
}

static uint32_t digest_tokens(const step_result *result) {
    uint64_t digest = 0;
    for (uint32_t row = 0; row < result->output_count; row++)
        digest = mix64(digest + 1 + (uint32_t)result->tokens[row]);
    return (uint32_t)digest;
}

void mirror_free(step_mirror *self) {
    for (size_t i = 0; i < self->tables.count; i++) free(self->tables.items[i].items);
    free(self->tables.items);
    free(self->sequences.items);
}

// Rank 0 ----------------------------------------------------------------------------------------------------

static buffer *begin_call(const step_mirror *self, message_kind kind, call_header header) {
    buffer *text = group_compose(self->group, kind);
    header.role = self->role;
    message_put(text, &header, sizeof header);
    return text;
}

static void repeat_set_slot(executor *target, uint32_t slot, const sampler *settings, const int32_t *history,
                            uint32_t history_length) {
    step_mirror *self = mirror_of_executor(target);
    buffer *text =
        begin_call(self, MESSAGE_SET_SLOT, (call_header){.slot = slot, .history_length = history_length});
    sampler flat = *settings;
    flat.stop_tokens = NULL;
    flat.biases = NULL;
    message_put(text, &flat, sizeof flat);
    message_put(text, settings->stop_tokens, settings->stop_token_count * sizeof(int32_t));
    message_put(text, settings->biases, settings->bias_count * sizeof(logit_bias));
    message_put(text, history, history_length * sizeof(int32_t));
    group_post_to_peers(self->group);
    self->backend->set_slot(self->executor, slot, settings, history, history_length);
}

static void repeat_copy_page(executor *target, uint32_t source_page, uint32_t target_page) {
    step_mirror *self = mirror_of_executor(target);
    begin_call(self, MESSAGE_COPY_PAGE,
               (call_header){.source_page = source_page, .target_page = target_page});
    group_post_to_peers(self->group);
    self->backend->copy_page(self->executor, source_page, target_page);
}

static void put_sequence(step_mirror *self, buffer *text, uint32_t index, const step_sequence *source) {
    page_table *known = table_at(self, index);
    uint32_t pages = page_count(source->start, source->token_count), kept = 0;
    while (kept < MIN(pages, known->count) && known->items[kept] == source->pages[kept]) kept++;
    table_replace_tail(known, kept, source->pages + kept, pages - kept);
    sequence_header header = {.slot = source->slot,
                              .start = source->start,
                              .token_count = source->token_count,
                              .output_count = source->output_count,
                              .unverified = source->unverified,
                              .kept_pages = kept,
                              .forced_rows = source->forced ? source->output_count : 0,
                              .masked_rows = source->masks ? source->output_count : 0};
    message_put(text, &header, sizeof header);
    message_put(text, source->tokens, source->token_count * sizeof(int32_t));
    message_put(text, source->pages + kept, (pages - kept) * sizeof(uint32_t));
    message_put(text, source->forced, header.forced_rows * sizeof(int32_t));
    message_put(text, source->masks, mask_words(self, header.masked_rows) * sizeof(uint32_t));
}

// The others hear first, so that all launch side by side.
static status repeat_launch(executor *target, const step *batch) {
    step_mirror *self = mirror_of_executor(target);
    buffer *text = begin_call(self, MESSAGE_LAUNCH, (call_header){.sequence_count = batch->sequence_count});
    for (uint32_t i = 0; i < batch->sequence_count; i++) put_sequence(self, text, i, &batch->sequences[i]);
    group_post_to_peers(self->group);
    TRY(group_flush(self->group));
    return self->backend->launch(self->executor, batch);
}

static status repeat_poll(executor *target, bool wait, bool *ended, step_result *result) {
    step_mirror *self = mirror_of_executor(target);
    TRY(self->backend->poll(self->executor, wait, ended, result));
    if (!*ended) return STATUS_OK;
    begin_call(self, MESSAGE_STEP_ENDED, (call_header){.tokens_digest = digest_tokens(result)});
    group_post_to_peers(self->group);
    return STATUS_OK;
}

const backend mirror_backend = {.name = "mirror",
                                .set_slot = repeat_set_slot,
                                .copy_page = repeat_copy_page,
                                .launch = repeat_launch,
                                .poll = repeat_poll};

// The other ranks -------------------------------------------------------------------------------------------

static status take_sampler(const step_mirror *self, rank_message *order, sampler *out) {
    message_read(order, out, sizeof *out);
    MESSAGE_REQUIRE(order, *(uint8_t *)&out->want_logprobs <= 1 && out->top_logprobs <= MAX_TOP_LOGPROBS &&
                               out->stop_token_count <= MAX_STOP_TOKENS &&
                               out->bias_count <= MAX_LOGIT_BIASES);
    out->stop_tokens = MESSAGE_TAKE(order, int32_t, out->stop_token_count);
    out->biases = MESSAGE_TAKE(order, logit_bias, out->bias_count);
    MESSAGE_REQUIRE(order, all_are_below(out->stop_tokens, out->stop_token_count, self->vocabulary));
    for (uint32_t i = 0; i < out->bias_count; i++)
        MESSAGE_REQUIRE(order, (uint32_t)out->biases[i].token < self->vocabulary);
    return STATUS_OK;
}

static status obey_set_slot(const step_mirror *self, const call_header *call, rank_message *order) {
    sampler settings = {};
    TRY(take_sampler(self, order, &settings));
    const int32_t *history = MESSAGE_TAKE(order, int32_t, call->history_length);
    MESSAGE_REQUIRE(order, call->slot < self->limits.sequences &&
                               call->history_length <= self->limits.context &&
                               all_are_below(history, call->history_length, self->vocabulary));
    self->backend->set_slot(self->executor, call->slot, &settings, history, call->history_length);
    return STATUS_OK;
}

static bool is_within_limits(const step_limits *limits, const sequence_header *header) {
    return (limits->outputs == 0 || header->slot < limits->sequences) && header->token_count > 0 &&
           (uint64_t)header->start + header->token_count <= limits->context &&
           header->output_count <= header->token_count &&
           header->unverified <= MIN(header->start, MAX_DRAFTS) &&
           (limits->outputs > 0 || header->unverified == 0) &&
           (header->forced_rows == 0 || header->forced_rows == header->output_count) &&
           (header->masked_rows == 0 || header->masked_rows == header->output_count);
}

static bool has_known_tokens(const step_mirror *self, const step_sequence *taken) {
    int32_t least = self->limits.outputs > 0 ? TOKEN_LAST_DRAWN : 0, vocabulary = (int32_t)self->vocabulary;
    for (uint32_t i = 0; i < taken->token_count; i++)
        if (taken->tokens[i] < least || taken->tokens[i] >= vocabulary) return false;
    for (uint32_t i = 0; taken->forced && i < taken->output_count; i++)
        if (taken->forced[i] >= vocabulary) return false;
    return true;
}

static status take_sequence(step_mirror *self, rank_message *order, uint32_t index, step_sequence *out) {
    sequence_header header = {};
    message_read(order, &header, sizeof header);
    page_table *known = table_at(self, index);
    uint32_t pages = page_count(header.start, header.token_count), fresh = pages - header.kept_pages;
    MESSAGE_REQUIRE(
        order, is_within_limits(&self->limits, &header) && header.kept_pages <= MIN(pages, known->count));
    *out = (step_sequence){.slot = header.slot,
                           .start = header.start,
                           .token_count = header.token_count,
                           .output_count = header.output_count,
                           .unverified = header.unverified,
                           .tokens = MESSAGE_TAKE(order, int32_t, header.token_count)};
    const uint32_t *tail = MESSAGE_TAKE(order, uint32_t, fresh);
    out->forced = MESSAGE_TAKE(order, int32_t, header.forced_rows);
    out->masks = MESSAGE_TAKE(order, uint32_t, mask_words(self, header.masked_rows));
    MESSAGE_REQUIRE(order, all_are_below(tail, fresh, self->pool_pages) && has_known_tokens(self, out));
    table_replace_tail(known, header.kept_pages, tail, fresh);
    out->pages = known->items;
    return STATUS_OK;
}

static status obey_launch(step_mirror *self, uint32_t count, rank_message *order) {
    MESSAGE_REQUIRE(order,
                    count > 0 && count <= self->limits.sequences && self->steps_in_flight < STEPS_IN_FLIGHT);
    VECTOR_RESERVE(&self->sequences, count);
    uint64_t tokens = 0, outputs = 0;
    for (uint32_t i = 0; i < count; i++) {
        TRY(take_sequence(self, order, i, &self->sequences.items[i]));
        tokens += self->sequences.items[i].token_count;
        outputs += self->sequences.items[i].output_count;
    }
    MESSAGE_REQUIRE(order, tokens <= self->limits.tokens && outputs <= self->limits.outputs);
    self->steps_in_flight++;
    step batch = {.sequences = self->sequences.items, .sequence_count = count};
    return self->backend->launch(self->executor, &batch);
}

static status obey_step_ended(step_mirror *self, uint32_t tokens_digest, const rank_message *order) {
    MESSAGE_REQUIRE(order, self->steps_in_flight > 0);
    self->steps_in_flight--;
    bool ended;
    step_result result;
    TRY(self->backend->poll(self->executor, true, &ended, &result));
    if (digest_tokens(&result) == tokens_digest) return STATUS_OK;
    return fail(STATUS_DATA_LOSS, "it drew other tokens than rank 0; give all ranks one kind of device");
}

status mirror_obey(step_mirror mirrors[ROLE_COUNT], rank_message *order) {
    call_header call = {};
    message_read(order, &call, sizeof call);
    MESSAGE_REQUIRE(order, call.role < ROLE_COUNT && mirrors[call.role].executor);
    step_mirror *self = &mirrors[call.role];
    switch (order->kind) {
        case MESSAGE_SET_SLOT: return obey_set_slot(self, &call, order);
        case MESSAGE_COPY_PAGE:
            MESSAGE_REQUIRE(order,
                            call.source_page < self->pool_pages && call.target_page < self->pool_pages);
            self->backend->copy_page(self->executor, call.source_page, call.target_page);
            return STATUS_OK;
        case MESSAGE_LAUNCH: return obey_launch(self, call.sequence_count, order);
        case MESSAGE_STEP_ENDED: return obey_step_ended(self, call.tokens_digest, order);
        default: return message_refuse(order);
    }
}
