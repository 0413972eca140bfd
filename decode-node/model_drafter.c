// The draft model has its own executor and pool, and gives each sequence that it follows private pages there.
// Prompts are read in the background, a chunk a step, once their first token is out. A round of drafts is a
// chain of steps joined by TOKEN_LAST_DRAWN, all launched at once. The first takes the target's newest tokens
// from the device, and the target's step takes the drafts from there too. Only for a grammar's masks or for
// other ranks do they come back to the host first.
//
// Its steps run in order and nothing else touches its pool, so pages and slots can be reused at once.
#include <math.h>

#include "common/base/numbers.h"
#include "common/kv/page_pool.h"
#include "decode-node/drafter.h"
#include "decode-node/request.h"

enum {
    // The first step of a round takes up to this many known tokens of a sequence, and one that is being
    // drawn.
    // A sequence that is further behind waits.
    ROUND_LAG_TOKENS = DRAFT_TOKENS_PER_SEQUENCE - 1,
    REACH_TOKENS = STEPS_IN_FLIGHT * (1 + MAX_DRAFTS),  // of the rounds in flight, beyond the known tokens
};

static const float PRIOR_CHANCE = 0.7F, PRIOR_TRIALS = 4;
// What is kept of the record at each draft that is judged; and at each token, so that a sequence that has
// stopped drafting tries again now and then, though too seldom to slow it.
static const float TRIAL_MEMORY = 0.98F, TOKEN_MEMORY = 0.998F;

typedef struct {
    VECTOR(uint32_t) pages;
    uint32_t
        launched;   // positions below it are in the draft model's KV, or on their way; no unverified draft is
    uint32_t seen;  // the sequence's length when it was last followed
    uint32_t collected;  // the drafts of this round that have come back to the host
    int32_t first_tokens[DRAFT_TOKENS_PER_SEQUENCE];  // of the round's first step
    float hits, trials;
} draft_state;

typedef struct {
    drafter base;
    draft_model model;
    page_pool *pool;
    sequence **slots;  // [limits.sequences]; NULL where free
    step_sequence *entries;
    uint64_t launched, ended;  // steps
    uint64_t chunks_end;       // no step from this one on reads a prompt
    // While a round is coming back to the host: its first step, and the sequence of each of its output rows,
    // NULL for one that has been forgotten.
    uint64_t awaited_step;
    VECTOR(sequence *) awaited_rows;
    size_t next_row;
} model_drafter;

static const int32_t last_drawn = TOKEN_LAST_DRAWN;

static void forget(drafter *base, sequence *source) {
    model_drafter *self = (model_drafter *)base;
    draft_state *state = source->draft_state;
    for (size_t row = 0; row < self->awaited_rows.count; row++) {
        if (self->awaited_rows.items[row] == source) self->awaited_rows.items[row] = NULL;
    }
    self->slots[source->draft_slot] = NULL;
    page_pool_release(self->pool, state->pages.items, (uint32_t)state->pages.count);
    free(state->pages.items);
    free(state);
}

static uint32_t reach_of(const sequence *source) {
    return MIN((uint32_t)source->tokens.count + REACH_TOKENS, source->request->length_limit);
}

static uint32_t pages_wanted(const sequence *source) { return DIVIDE_UP(reach_of(source), PAGE_TOKENS); }

static bool knows_tokens(const model_drafter *self, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if ((uint32_t)tokens[i] >= self->model.vocabulary) return false;
    }
    return true;
}

// Whether the draft model can take the sequence's tokens from `first` on, and drafts after them.
static bool can_read(const model_drafter *self, const sequence *source, uint32_t first) {
    return reach_of(source) <= self->model.limits.context &&
           knows_tokens(self, source->tokens.items + first, source->tokens.count - first);
}

// Biases are in ascending order.
static bool can_sample(const model_drafter *self, const sampler *settings) {
    return knows_tokens(self, settings->stop_tokens, settings->stop_token_count) &&
           (settings->bias_count == 0 ||
            knows_tokens(self, &settings->biases[settings->bias_count - 1].token, 1));
}

static void adopt(model_drafter *self, sequence *source) {
    uint32_t slot = 0;
    while (slot < self->model.limits.sequences && self->slots[slot]) slot++;
    if (slot == self->model.limits.sequences || pages_wanted(source) > page_pool_available(self->pool))
        return;
    if (!can_sample(self, &source->request->settings) || !can_read(self, source, 0)) return;
    draft_state *state = source->draft_state = NEW(draft_state);
    *state = (draft_state){.seen = (uint32_t)source->tokens.count};
    source->draft_slot = slot;
    self->slots[slot] = source;
    sampler settings = source->request->settings;
    settings.choice = source->choice;
    settings.want_logprobs = false;
    self->model.backend->set_slot(self->model.executor, slot, &settings, source->tokens.items, 0);
}

static void forget_trials(draft_state *state, float kept) {
    state->hits *= kept;
    state->trials *= kept;
}

// A round leaves KV for each draft but the last, and that of the accepted ones counts.
static void learn(const step_part *part, uint32_t accepted) {
    draft_state *state = part->sequence->draft_state;
    float trials = (float)MIN(accepted + 1, part->draft_count);
    forget_trials(state, powf(TRIAL_MEMORY, trials));
    state->hits += (float)accepted;
    state->trials += trials;
    uint32_t valid = (uint32_t)part->sequence->tokens.count - 1 - (accepted == part->draft_count);
    state->launched = MAX(state->launched, valid);
}

// A sequence that outgrows the draft model's pool, context or vocabulary goes on without drafts.
static void follow_sequence(model_drafter *self, sequence *source) {
    bool has_output = source->tokens.count > source->request->base.token_count;
    if (!source->draft_state && has_output && sequence_unverified_drafts(source) == 0) adopt(self, source);
    draft_state *state = source->draft_state;
    if (!state) return;
    bool readable = can_read(self, source, state->seen);
    forget_trials(state, powf(TOKEN_MEMORY, (float)(source->tokens.count - state->seen)));
    state->seen = (uint32_t)source->tokens.count;
    uint32_t wanted = pages_wanted(source), held = (uint32_t)state->pages.count;
    VECTOR_RESERVE(&state->pages, wanted);
    if (readable && page_pool_reserve(self->pool, wanted - held, state->pages.items + held)) {
        state->pages.count = wanted;
        return;
    }
    forget(&self->base, source);
    source->draft_state = NULL;
}

static status collect_steps(model_drafter *self) {
    while (self->ended < self->launched) {
        bool ended;
        step_result result;
        TRY(self->model.backend->poll(self->model.executor, false, &ended, &result));
        if (!ended) break;
        if (self->ended++ < self->awaited_step || self->awaited_rows.count == 0) continue;
        for (uint32_t row = 0; row < result.output_count; row++) {
            sequence *source = self->awaited_rows.items[self->next_row++];
            if (source) source->round[++((draft_state *)source->draft_state)->collected] = result.tokens[row];
        }
    }
    return STATUS_OK;
}

static step_sequence entry_for(const sequence *source, uint32_t start, const int32_t *tokens,
                               uint32_t count) {
    const draft_state *state = source->draft_state;
    return (step_sequence){.slot = source->draft_slot,
                           .start = start,
                           .token_count = count,
                           .tokens = tokens,
                           .pages = state->pages.items,
                           .partner_slot = source->slot};
}

static status launch(model_drafter *self, uint32_t entry_count) {
    self->launched++;
    step batch = {.sequences = self->entries, .sequence_count = entry_count};
    return self->model.backend->launch(self->model.executor, &batch);
}

static uint32_t lag_tokens(const draft_state *state) {
    return state->seen - MIN(state->launched, state->seen);
}

// A round would have to queue behind the chunk of a prompt, or might find no room.
static bool is_busy(const model_drafter *self) {
    return self->ended < self->chunks_end ||
           self->launched - self->ended + MAX_DRAFTS > DRAFT_STEPS_IN_FLIGHT;
}

static double hit_rate(const draft_state *state) {
    return (state->hits + PRIOR_TRIALS * PRIOR_CHANCE) / (state->trials + PRIOR_TRIALS);
}

// Reading along takes the device from the target, so a sequence whose drafts would not pay falls behind.
static status follow(drafter *base, sequence *const *sequences, uint32_t count, double least_chance) {
    model_drafter *self = (model_drafter *)base;
    TRY(collect_steps(self));
    for (uint32_t i = 0; i < count; i++) follow_sequence(self, sequences[i]);
    for (uint32_t i = 0; i < count && !is_busy(self); i++) {
        draft_state *state = sequences[i]->draft_state;
        if (!state || lag_tokens(state) <= ROUND_LAG_TOKENS || hit_rate(state) <= least_chance) continue;
        uint32_t tokens = MIN(lag_tokens(state) - 1, self->model.limits.tokens);
        self->entries[0] =
            entry_for(sequences[i], state->launched, sequences[i]->tokens.items + state->launched, tokens);
        state->launched += tokens;
        TRY(launch(self, 1));
        self->chunks_end = self->launched;
    }
    return STATUS_OK;
}

static double foresight(const drafter *base, const sequence *source) {
    (void)base, (void)source;
    return 1;
}

static double chance(const drafter *base, const sequence *source, uint32_t index) {
    (void)index;
    const draft_state *state = source->draft_state;
    if (!state || lag_tokens(state) > ROUND_LAG_TOKENS || is_busy((const model_drafter *)base)) return 0;
    return hit_rate(state);
}

// Takes the tokens that the draft model lacks, up to the one that the target's step starts with. After a
// round in flight those are the last two, since a round's last draft has no KV, and may be accepted.
static step_sequence open_round(const sequence *source) {
    draft_state *state = source->draft_state;
    bool follows_round = sequence_unverified_drafts(source) > 0;
    uint32_t newest = source->launched, start = follows_round ? newest - 1 : MIN(state->launched, newest);
    for (uint32_t position = start; position <= newest; position++) {
        bool known = !follows_round && position < state->seen;
        state->first_tokens[position - start] = known ? source->tokens.items[position] : TOKEN_FROM_PARTNER;
    }
    if (!follows_round) state->launched = newest + 1;
    state->collected = 0;
    return entry_for(source, start, state->first_tokens, newest + 1 - start);
}

// Lays out the step that draws draft number `index`, and returns how many sequences it has.
static uint32_t plan_round_step(model_drafter *self, sequence *const *sequences, uint32_t count,
                                uint32_t index, bool through_host) {
    uint32_t entry_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        sequence *each = sequences[i];
        if (each->draft_count <= index) continue;
        step_sequence *entry = &self->entries[entry_count++];
        *entry = index == 0 ? open_round(each) : entry_for(each, each->launched + index, &last_drawn, 1);
        entry->output_count = 1;
        entry->unverified = sequence_unverified_drafts(each);
        each->round[1 + index] = TOKEN_FROM_PARTNER;
        if (through_host) VECTOR_PUSH(&self->awaited_rows, each);
    }
    return entry_count;
}

static status launch_round(model_drafter *self, sequence *const *sequences, uint32_t count) {
    bool through_host = !self->model.feeds_target;
    for (uint32_t i = 0; i < count; i++)
        through_host |= sequences[i]->draft_count > 0 && sequences[i]->matcher;
    self->awaited_step = self->launched;
    for (uint32_t index = 0;; index++) {
        uint32_t entry_count = plan_round_step(self, sequences, count, index, through_host);
        if (entry_count == 0) return STATUS_OK;
        TRY(launch(self, entry_count));
    }
}

static status propose(drafter *base, sequence *const *sequences, uint32_t count, bool *ready) {
    model_drafter *self = (model_drafter *)base;
    TRY(self->awaited_rows.count > 0 ? collect_steps(self) : launch_round(self, sequences, count));
    *ready = self->next_row == self->awaited_rows.count;
    if (*ready) self->awaited_rows.count = self->next_row = 0;
    return STATUS_OK;
}

static void destroy(drafter *base) {
    model_drafter *self = (model_drafter *)base;
    free((void *)self->awaited_rows.items);
    page_pool_destroy(self->pool);
    free((void *)self->slots);
    free(self->entries);
    free(self);
}

drafter *model_drafter_create(const draft_model *source) {
    ASSERT(source->limits.tokens >= source->limits.sequences * DRAFT_TOKENS_PER_SEQUENCE);
    model_drafter *self = NEW(model_drafter);
    *self = (model_drafter){.base = {follow, foresight, chance, propose, learn, forget, destroy,
                                     .runs_ahead = source->feeds_target},
                            .model = *source,
                            .pool = page_pool_create(source->pages, (page_watcher){}),
                            .slots = NEW_ARRAY(sequence *, source->limits.sequences),
                            .entries = NEW_ARRAY(step_sequence, source->limits.sequences)};
    return &self->base;
}
