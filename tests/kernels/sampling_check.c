// Generates a few tokens for each of many slots, twice. The first pass keeps two steps in flight and feeds
// them TOKEN_LAST_DRAWN. The second spells the tokens out, and checks each draw against the definition in
// sampling.h, applied to the backend's own logits.
#include <string.h>

#include "common/base/parallel.h"
#include "tests/kernels/session.h"

enum { SLOTS = 12, ROUNDS = 6, MOST_ROWS = 3, PROMPT_LENGTH = 9, STOP_TOKENS = 12, BIASES = 30 };
// How far sums and logarithms in FP32 may stray.
static const double SLACK = 1e-4;

typedef struct {
    sampler settings;
    int32_t stop_tokens[STOP_TOKENS];
    logit_bias biases[BIASES];
    int32_t history[PAGE_TOKENS];
    uint32_t first_start;
    int32_t forced[ROUNDS][MOST_ROWS];
    uint32_t *masks;  // [round][row][word]
    int32_t drawn[ROUNDS][MOST_ROWS];
} slot_plan;

typedef struct {
    fixture *source;
    uint32_t vocabulary, mask_words, rows;
    slot_plan slots[SLOTS];
    session on;
    uint32_t round;
    step_result result;
} trial;

typedef struct {
    double score;
    int32_t token;
} candidate;

static bool has(const trial *self, uint32_t feature) { return fixture_has(self->source, feature); }
static bool allows(const uint32_t *mask, int32_t token) {
    return !mask || (mask[token / 32] >> token % 32 & 1);
}

static const uint32_t *masks_of(const trial *self, const slot_plan *slot, uint32_t round) {
    return slot->masks ? slot->masks + (size_t)round * self->rows * self->mask_words : NULL;
}

static void plan_masks(trial *self, slot_plan *slot) {
    uint64_t *random = &self->source->random;
    slot->masks = FIXTURE_ARRAY(self->source, uint32_t, (size_t)ROUNDS * self->rows * self->mask_words);
    for (size_t row = 0; row < (size_t)ROUNDS * self->rows; row++) {
        uint32_t *mask = slot->masks + row * self->mask_words;
        for (uint32_t i = 0; !has(self, WITH_STOPS_ONLY_MASK) && i < self->mask_words; i++)
            mask[i] = random_next(random);
        for (uint32_t i = 0; i < 3; i++) mask[slot->stop_tokens[i] / 32] |= 1U << slot->stop_tokens[i] % 32;
    }
}

// Slots differ in how much of their history is output, and every third has no mask or forced row.
static void plan_slot(trial *self, uint32_t index) {
    slot_plan *slot = &self->slots[index];
    uint64_t *random = &self->source->random;
    sampler *settings = &slot->settings;
    *settings = self->source->test.settings;
    if (has(self, WITH_GREEDY_SLOTS) && index % 2) *settings = (sampler){.top_p = 1, .repetition_penalty = 1};
    settings->seed = random_next(random);
    settings->choice = index % 3;
    settings->prompt_length = PROMPT_LENGTH;
    slot->first_start = PROMPT_LENGTH - 1 + 2 * index;
    for (uint32_t i = 0; i < PAGE_TOKENS; i++)
        slot->history[i] = (int32_t)random_below(random, self->vocabulary);
    for (uint32_t i = 0; i < STOP_TOKENS; i++)
        slot->stop_tokens[i] = (int32_t)random_below(random, self->vocabulary);
    for (uint32_t i = 0; i < BIASES; i++) {
        slot->biases[i] = (logit_bias){(int32_t)((index + 7 * i) % self->vocabulary),
                                       (float)(12 * random_unit(random) - 6)};
    }
    settings->stop_tokens = slot->stop_tokens;
    settings->stop_token_count = has(self, WITH_STOP_TOKENS) ? STOP_TOKENS : 0;
    settings->min_position = has(self, WITH_STOP_TOKENS) ? slot->first_start + ROUNDS / 2 + 1 : 0;
    settings->biases = slot->biases;
    settings->bias_count = has(self, WITH_LOGIT_BIASES) ? BIASES : 0;
    for (uint32_t i = 0; i < ROUNDS * MOST_ROWS; i++) {
        bool forced = has(self, WITH_FORCED_ROWS) && index % 3 && random_below(random, 2);
        slot->forced[i / MOST_ROWS][i % MOST_ROWS] =
            forced ? (int32_t)random_below(random, self->vocabulary) : -1;
    }
    if (has(self, WITH_MASKS) && index % 3) plan_masks(self, slot);
}

// Each round takes the slots in another order.
static uint32_t slot_at(uint32_t round, uint32_t place) { return (place + 5 * round) % SLOTS; }

static status launch_round(trial *self, uint32_t round, bool spelled_out) {
    const uint32_t page = 0;  // no operation here touches KV
    step_sequence sequences[SLOTS];
    int32_t tokens[SLOTS][MOST_ROWS];
    for (uint32_t place = 0; place < SLOTS; place++) {
        slot_plan *slot = &self->slots[slot_at(round, place)];
        uint32_t start = slot->first_start + round * self->rows;
        if (round == 0)
            self->on.compute->set_slot(self->on.main, slot_at(round, place), &slot->settings, slot->history,
                                       start);
        if (round > 0 && spelled_out) slot->history[start] = slot->drawn[round - 1][self->rows - 1];
        memcpy(tokens[place], slot->history + start, sizeof tokens[place]);
        if (round > 0 && !spelled_out) tokens[place][0] = TOKEN_LAST_DRAWN;
        bool forcing = has(self, WITH_FORCED_ROWS) && slot_at(round, place) % 3;
        sequences[place] = (step_sequence){slot_at(round, place),
                                           start,
                                           self->rows,
                                           self->rows,
                                           tokens[place],
                                           &page,
                                           forcing ? slot->forced[round] : NULL,
                                           .masks = masks_of(self, slot, round)};
    }
    return self->on.compute->launch(self->on.main, &(step){sequences, SLOTS, .want_logits = spelled_out});
}

static status await_round(trial *self) {
    bool ended = false;
    TRY(self->on.compute->poll(self->on.main, true, &ended, &self->result));
    ASSERT(ended && self->result.output_count == SLOTS * self->rows);
    return STATUS_OK;
}

static int likeliest_first(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score ? 1 : -1) : a->token - b->token;
}

static bool is_stop_token(const sampler *settings, int32_t token) {
    for (uint32_t i = 0; i < settings->stop_token_count; i++) {
        if (settings->stop_tokens[i] == token) return true;
    }
    return false;
}

// Steps 1 to 3 of the definition. Returns how many tokens remain, likeliest first.
static uint32_t rank(const trial *self, const slot_plan *slot, uint32_t position, const uint32_t *mask,
                     const float *logits, candidate *ranked) {
    const sampler *settings = &slot->settings;
    uint32_t count = 0;
    for (int stops_allowed = position >= settings->min_position; count == 0 && stops_allowed <= 1;
         stops_allowed++) {
        for (int32_t token = 0; token < (int32_t)self->vocabulary; token++) {
            uint32_t uses = 0, output_uses = 0;
            for (uint32_t i = 0; i < position; i++) {
                uses += slot->history[i] == token;
                output_uses += slot->history[i] == token && i >= settings->prompt_length;
            }
            float score = uses ? sampler_penalize(settings, logits[token], output_uses) : logits[token];
            for (uint32_t i = 0; i < settings->bias_count; i++)
                score += slot->biases[i].token == token ? slot->biases[i].bias : 0;
            if (isnan(score) || !allows(mask, token) || (!stops_allowed && is_stop_token(settings, token)))
                continue;
            ranked[count++] =
                (candidate){settings->temperature > 0 ? score / (double)settings->temperature : score, token};
        }
    }
    qsort(ranked, count, sizeof *ranked, likeliest_first);
    return count;
}

static uint32_t with_equals(const candidate *ranked, uint32_t count, uint32_t kept) {
    while (kept < count && ranked[kept].score == ranked[kept - 1].score) kept++;
    return kept;
}

// Step 4, with its bounds widened by `slack`, which may be negative.
static uint32_t count_kept(const sampler *settings, const candidate *ranked, uint32_t count, double slack) {
    if (settings->top_k > 0) count = with_equals(ranked, count, MIN(settings->top_k, count));
    double total = 0, held = 0;
    for (uint32_t i = 0; i < count; i++) total += exp(ranked[i].score - ranked[0].score);
    uint32_t kept = 0;
    do {
        held += exp(ranked[kept++].score - ranked[0].score);
    } while (kept < count && (settings->top_p == 1 || held < (settings->top_p + slack) * total) &&
             exp(ranked[kept].score - ranked[0].score) >= settings->min_p * (1 - slack));
    return with_equals(ranked, count, kept);
}

static status check_draw(const sampler *settings, uint32_t position, const candidate *ranked, uint32_t count,
                         int32_t token) {
    uint32_t place = 0, winner = 0;
    while (place < count && ranked[place].token != token) place++;
    if (settings->temperature > 0) {
        uint64_t key = sampler_noise_key(settings, position);
        double best = -INFINITY;
        for (uint32_t i = 0, kept = count_kept(settings, ranked, count, -SLACK); i < kept; i++) {
            double score = ranked[i].score + sampler_noise(key, ranked[i].token);
            if (score > best) best = score, winner = i;
        }
        bool may_be_kept = place < count_kept(settings, ranked, count, SLACK);
        if (may_be_kept && ranked[place].score + sampler_noise(key, token) >= best - SLACK) return STATUS_OK;
    } else if (place == 0) {
        return STATUS_OK;
    }
    return fail(STATUS_DATA_LOSS, "drew %d (rank %u of %u left), not %d (rank %u)", token, place, count,
                ranked[winner].token, winner);
}

static status check_logprobs(const trial *self, const sampler *settings, const float *logits, int32_t token,
                             const row_logprobs *got, candidate *ranked) {
    double total = 0;
    for (uint32_t i = 0; i < self->vocabulary; i++) {
        ranked[i] = (candidate){logits[i], (int32_t)i};
        total += exp(logits[i]);
    }
    qsort(ranked, self->vocabulary, sizeof *ranked, likeliest_first);
    if (!(fabs(got->logprob - (logits[token] - log(total))) < SLACK)) {
        return fail(STATUS_DATA_LOSS, "logprob %g, not %g", got->logprob, logits[token] - log(total));
    }
    for (uint32_t i = 0; i < settings->top_logprobs; i++) {
        double wanted = ranked[i].score - log(total);
        if (got->top_tokens[i] == ranked[i].token && fabs(got->top_logprobs[i] - wanted) < SLACK) continue;
        return fail(STATUS_DATA_LOSS, "top logprob %u is %d at %g, not %d at %g", i, got->top_tokens[i],
                    got->top_logprobs[i], ranked[i].token, wanted);
    }
    return STATUS_OK;
}

static status check_row(void *context, size_t row) {
    const trial *self = context;
    const slot_plan *slot = &self->slots[slot_at(self->round, row / self->rows)];
    uint32_t index = row % self->rows, position = slot->first_start + self->round * self->rows + index + 1;
    const float *logits = self->result.logits + row * self->vocabulary;
    const uint32_t *mask =
        slot->masks ? masks_of(self, slot, self->round) + (size_t)index * self->mask_words : NULL;
    int32_t token = self->result.tokens[row], forced = slot->forced[self->round][index];

    candidate *ranked = NEW_ARRAY(candidate, self->vocabulary);
    uint32_t count = rank(self, slot, position, mask, logits, ranked);
    status verdict = STATUS_OK;
    if (count == 0) {
        verdict = fail(STATUS_DATA_LOSS, "every logit is NaN");
    } else if (forced < 0) {
        verdict = check_draw(&slot->settings, position, ranked, count, token);
    } else if (token != forced) {
        verdict = fail(STATUS_DATA_LOSS, "reported %d, not the forced %d", token, forced);
    }
    if (verdict == STATUS_OK && slot->settings.want_logprobs) {
        verdict = check_logprobs(self, &slot->settings, logits, token, &self->result.logprobs[row], ranked);
    }
    if (verdict == STATUS_OK && token != slot->drawn[self->round][index]) {
        verdict = fail(STATUS_DATA_LOSS, "drew %d with steps in flight, but %d alone",
                       slot->drawn[self->round][index], token);
    }
    free(ranked);
    return verdict == STATUS_OK ? STATUS_OK
                                : fail(verdict, "step %u row %zu: %s", self->round, row, status_message());
}

static status run_passes(trial *self, const target *where) {
    step_limits limits = {SLOTS, SLOTS * MOST_ROWS, SLOTS * MOST_ROWS, PAGE_TOKENS};
    TRY(session_open(&self->on, self->source, where, &limits, 1));
    TRY(launch_round(self, 0, false));
    for (uint32_t round = 0; round < ROUNDS; round++) {
        if (round + 1 < ROUNDS) TRY(launch_round(self, round + 1, false));
        TRY(await_round(self));
        for (uint32_t row = 0; row < self->result.output_count; row++) {
            int32_t token = self->result.tokens[row];
            if ((uint32_t)token >= self->vocabulary)
                return fail(STATUS_DATA_LOSS, "step %u row %u: drew %d", round, row, token);
            self->slots[slot_at(round, row / self->rows)].drawn[round][row % self->rows] = token;
        }
    }
    for (self->round = 0; self->round < ROUNDS; self->round++) {
        TRY(launch_round(self, self->round, true));
        TRY(await_round(self));
        TRY(parallel_for(self->result.output_count, parallel_core_count(), check_row, self));
    }
    return STATUS_OK;
}

void check_sampling(const kernel_case *test, const target *targets, size_t target_count, report *out) {
    fixture *source = fixture_create(test);
    trial *self = FIXTURE_ARRAY(source, trial, 1);
    self->source = source;
    self->vocabulary = source->code.vocabulary;
    self->mask_words = DIVIDE_UP(self->vocabulary, 32);
    self->rows = has(self, WITH_DRAFT_ROWS) ? MOST_ROWS : 1;
    for (uint32_t i = 0; i < SLOTS; i++) plan_slot(self, i);
    for (size_t i = 0; i < target_count; i++) {
        report_result(out, test, &targets[i], run_passes(self, &targets[i]));
        session_close(&self->on);
    }
    fixture_destroy(source);
}
