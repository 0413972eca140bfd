#include "decode-node/sequence.h"

#include <string.h>

#include "common/text/grammar.h"
#include "decode-node/request.h"

static const attempt *attempt_of(const sequence *self) { return &self->request->base; }
static page_pool *pool_of(const sequence *self) { return attempt_of(self)->owner->engine->pool; }
static uint32_t length_of(const sequence *self) { return (uint32_t)self->tokens.count; }
static bool is_first_choice(const sequence *self) { return self == self->request->sequences; }
static bool has_partial_page(const sequence *self) { return attempt_of(self)->boundary % PAGE_TOKENS != 0; }

// The first choice writes on in the partly filled page at the boundary, and the others in copies of it. What
// the first has added by the time of a copy is overwritten before it is read.
static bool takes_over_partial_page(const sequence *self) {
    return is_first_choice(self) && has_partial_page(self);
}

void sequence_init(sequence *self, decode_request *request, const choice_message *choice) {
    const attempt *base = &request->base;
    *self = (sequence){.request = request, .choice = choice->index, .launched = base->boundary};
    VECTOR_RESERVE(&self->tokens, base->token_count + choice->n_received);
    memcpy(self->tokens.items, base->tokens, base->token_count * sizeof *base->tokens);
    self->tokens.count = base->token_count;
    for (size_t i = 0; i < choice->n_received; i++) VECTOR_PUSH(&self->tokens, choice->received[i]);
}

// The last token of a full sequence is never fed back.
static uint32_t first_page_count(const sequence *self) {
    uint32_t positions = MIN(length_of(self), self->request->length_limit - 1);
    return DIVIDE_UP(MAX(positions, attempt_of(self)->token_count), PAGE_TOKENS);
}

uint32_t sequence_first_pages(const sequence *self) {
    return first_page_count(self) - attempt_whole_pages(attempt_of(self)) - takes_over_partial_page(self);
}

void sequence_reserve(sequence *self) {
    uint32_t count = first_page_count(self), own = attempt_whole_pages(attempt_of(self));
    VECTOR_RESERVE(&self->pages, count);
    self->pages.count = count;
    if (takes_over_partial_page(self)) {
        self->pages.items[own] = attempt_of(self)->pages[own];
        page_pool_retain(pool_of(self), self->pages.items[own++]);
    }
    ASSERT(page_pool_reserve(pool_of(self), count - own, self->pages.items + own));
}

status sequence_start(sequence *self) {
    const decode_request *request = self->request;
    if (self->finished) return STATUS_OK;
    // Only now, since a handoff in place may have swapped some for cached ones.
    memcpy(self->pages.items, request->base.pages, attempt_whole_pages(&request->base) * sizeof(uint32_t));
    if (!request->grammar) return STATUS_OK;
    self->matcher = grammar_matcher_create(request->grammar, request->settings.stop_tokens,
                                           request->settings.stop_token_count);
    for (uint32_t position = request->base.token_count; position < length_of(self); position++) {
        if (grammar_matcher_advance(self->matcher, self->tokens.items[position])) continue;
        return fail(STATUS_INVALID_ARGUMENT, "the ids received do not follow the grammar");
    }
    return STATUS_OK;
}

void sequence_release(sequence *self) {
    uint32_t shared = attempt_whole_pages(attempt_of(self));
    if (self->pages.count > 0) {
        page_pool_release(pool_of(self), self->pages.items + shared, (uint32_t)self->pages.count - shared);
    }
    if (self->matcher) grammar_matcher_free(self->matcher);
    free(self->tokens.items);
    free(self->pages.items);
    *self = (sequence){.request = self->request, .choice = self->choice, .finished = true};
}

void sequence_count_holds(const sequence *self, uint32_t *holders) {
    for (size_t i = attempt_whole_pages(attempt_of(self)); i < self->pages.count; i++)
        holders[self->pages.items[i]]++;
}

// The first choice scores the prompt: the row of each position but the last reports the token that follows
// it.
static uint32_t positions_to_score(const sequence *self) {
    if (!self->request->score_prompt || !is_first_choice(self)) return 0;
    uint32_t end = attempt_of(self)->token_count - 1;
    return end - MIN(self->launched, end);
}

uint32_t sequence_further_pages(const sequence *self) {
    uint32_t most = DIVIDE_UP(self->request->length_limit - 1, PAGE_TOKENS);
    return self->finished ? 0 : most - MIN((uint32_t)self->pages.count, most);
}

bool sequence_wants_step(const sequence *self) {
    if (self->finished) return false;
    return positions_to_score(self) > 0 ||
           length_of(self) + self->draws_in_flight < self->request->length_limit;
}

bool sequence_awaits_result(const sequence *self) { return self->draws_in_flight > 0 && self->matcher; }

bool sequence_is_caught_up(const sequence *self) { return self->launched + 1 >= length_of(self); }

uint32_t sequence_backlog_tokens(const sequence *self) {
    return self->finished || sequence_is_caught_up(self) ? 0 : length_of(self) - 1 - self->launched;
}

bool sequence_grow(sequence *self, uint32_t position) {
    while (self->pages.count <= position / PAGE_TOKENS) {
        uint32_t page;
        if (!page_pool_reserve(pool_of(self), 1, &page)) return false;
        VECTOR_PUSH(&self->pages, page);
    }
    return true;
}

// Reports the last `count` tokens.
static void report_tokens(sequence *self, uint32_t count, wire_finish finish, const row_logprobs *rows) {
    const decode_request *request = self->request;
    tokens_message tokens = WIRE_INIT(TOKENS);
    tokens.choice = self->choice;
    tokens.first_number = length_of(self) - count - request->base.token_count;
    tokens.ids = self->tokens.items + length_of(self) - count;
    tokens.n_ids = count;
    tokens.finish = finish;
    outbox_add_tokens(attempt_outbox(&request->base), request->base.id, &tokens,
                      (score_rows){rows, count, request->settings.top_logprobs});
    self->finished = finish != WIRE_FINISH(NONE);
}

void sequence_finish_if_full(sequence *self) {
    if (self->finished || self->steps_in_flight > 0 || sequence_wants_step(self)) return;
    report_tokens(self, 0, WIRE_FINISH(LENGTH), NULL);
}

// These go to the executor just before the sequence's first step, which keeps the pages held until they are
// done.
static void prepare_slot(const sequence *self) {
    const attempt *base = attempt_of(self);
    const backend *compute = base->owner->engine->options.backend;
    sampler settings = self->request->settings;
    settings.choice = self->choice;
    compute->set_slot(base->owner->executor, self->slot, &settings, self->tokens.items, base->boundary);
    if (has_partial_page(self) && !is_first_choice(self)) {
        uint32_t index = attempt_whole_pages(base);
        compute->copy_page(base->owner->executor, base->pages[index], self->pages.items[index]);
    }
}

// Writes the mask of each output row, and drops the drafts from the first that the grammar forbids. Returns
// false if no token at all can follow.
static bool write_masks(sequence *self, step_room *room, step_sequence *entry) {
    size_t words = DIVIDE_UP(attempt_of(self)->owner->engine->options.vocabulary, 32);
    if (!grammar_matcher_mask(self->matcher, room->masks)) return false;
    entry->masks = room->masks;
    room->masks += words;
    const int32_t *drafts = self->round + 1;
    uint32_t allowed = 0, advanced = 0;
    while (allowed < self->draft_count && grammar_matcher_advance(self->matcher, drafts[allowed])) {
        advanced++;
        if (!grammar_matcher_mask(self->matcher, room->masks)) break;
        room->masks += words;
        allowed++;
    }
    grammar_matcher_roll_back(self->matcher, advanced);
    self->draft_count = allowed;
    return true;
}

static void plan_scoring(sequence *self, const step_room *room, step_sequence *entry) {
    entry->token_count = entry->output_count =
        MIN(positions_to_score(self), 1 + MIN(room->tokens, room->outputs));
    entry->forced = entry->tokens + 1;
}

static bool plan_drawing(sequence *self, step_room *room, step_sequence *entry) {
    uint32_t known = length_of(self) - MIN(self->launched, length_of(self));
    entry->token_count = MIN(MAX(known, 1), 1 + room->tokens);
    if (entry->token_count < known) return true;

    self->draft_count = MIN(self->draft_count, MIN(room->tokens, room->outputs));
    if (self->matcher && !write_masks(self, room, entry)) return false;
    if (known <= 1) {
        self->round[0] = known ? entry->tokens[0] : TOKEN_LAST_DRAWN;
        entry->tokens = self->round;
    }
    entry->token_count += self->draft_count;
    entry->output_count = 1 + self->draft_count;
    entry->unverified = sequence_unverified_drafts(self);
    entry->partner_slot = self->draft_slot;
    self->draws_in_flight += entry->output_count;
    return true;
}

bool sequence_join_step(sequence *self, step_room *room, step_part *part, step_sequence *entry) {
    *entry = (step_sequence){.slot = self->slot, .start = self->launched};
    if (self->launched < length_of(self)) entry->tokens = self->tokens.items + self->launched;
    bool scores = positions_to_score(self) > 0;
    if (scores) {
        plan_scoring(self, room, entry);
    } else if (!plan_drawing(self, room, entry)) {
        report_tokens(self, 0, WIRE_FINISH(STOP), NULL);
        return false;
    }
    if (self->launched == attempt_of(self)->boundary) prepare_slot(self);
    entry->pages = self->pages.items;
    *part = (step_part){self, entry->start, entry->output_count, self->draft_count, .scores = scores};
    memcpy(part->drafts, self->round + 1, self->draft_count * sizeof *part->drafts);
    self->draft_count = 0;
    room->tokens -= entry->token_count - 1;
    room->outputs -= MAX(entry->output_count, 1) - 1;
    self->launched += entry->token_count;
    self->steps_in_flight++;
    return true;
}

static wire_finish append_token(sequence *self, int32_t token) {
    const sampler *settings = &self->request->settings;
    VECTOR_PUSH(&self->tokens, token);
    for (uint32_t i = 0; i < settings->stop_token_count; i++) {
        if (token == settings->stop_tokens[i]) return WIRE_FINISH(STOP);
    }
    // The mask can be overruled only if the logits of all that it allows are NaN.
    if (self->matcher && !grammar_matcher_advance(self->matcher, token)) return WIRE_FINISH(LENGTH);
    return length_of(self) == self->request->length_limit ? WIRE_FINISH(LENGTH) : WIRE_FINISH(NONE);
}

// Every token that is kept is one that the model drew. A draft only decides whether the row after it, which
// was computed on the assumption that the draft was right, may be used too. The device has applied the same
// rule to any step that was launched since: see relay.h.
static uint32_t take_draws(const step_part *part, const step_result *result, uint32_t first_row) {
    sequence *self = part->sequence;
    const int32_t *drawn = result->tokens + first_row;
    const int32_t *drafts =
        part->drafts[0] == TOKEN_FROM_PARTNER ? result->fed + first_row + 1 : part->drafts;
    uint32_t taken = 0;
    wire_finish finish = WIRE_FINISH(NONE);
    for (bool usable = true; usable && finish == WIRE_FINISH(NONE); taken++) {
        usable = taken < part->draft_count && drawn[taken] == drafts[taken];
        finish = append_token(self, drawn[taken]);
    }
    self->launched -= part->output_count - taken;
    report_tokens(self, taken, finish, self->request->report_logprobs ? result->logprobs + first_row : NULL);

    role_counters *counters = &attempt_of(self)->owner->counters;
    counters->sequence_steps++;
    counters->generated_tokens += taken;
    counters->drafted_tokens += part->draft_count;
    counters->accepted_tokens += taken - 1;
    return taken - 1;
}

uint32_t sequence_take_result(const step_part *part, const step_result *result, uint32_t first_row) {
    sequence *self = part->sequence;
    const decode_request *request = self->request;
    self->steps_in_flight--;
    if (!part->scores) self->draws_in_flight -= part->output_count;
    if (attempt_has_ended(&request->base) || self->finished || part->output_count == 0) return 0;
    if (!part->scores) return take_draws(part, result, first_row);
    score_rows scores = {result->logprobs + first_row, part->output_count, request->settings.top_logprobs};
    outbox_add_prompt_scores(attempt_outbox(&request->base), request->base.id, part->start + 1, scores);
    return 0;
}
