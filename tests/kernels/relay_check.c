// Launches a step with drafts, a draft model's round and the next step before reading any result. Every draw
// is forced to be the text's next token, so the text says which drafts are accepted, where each later row
// must land, and what its logits must be. The draft model is a second copy of the target.
#include <string.h>

#include "tests/kernels/judge.h"

enum { DRAFTS = 7, NEXT_DRAFTS = 3, TABLE_PAGES = 3, STEPS = 2 + NEXT_DRAFTS };

// Of the first step. The next is planned for a page that it does not reach; ends with a page; stays where it
// is; moves back over the edge of a page or of a window; and moves back at the very start of the text.
static const struct {
    uint32_t start, accepted;
} rounds[] = {{55, 0}, {61, 0}, {62, DRAFTS}, {120, 3}, {63, 1}, {0, 2}, {127, DRAFTS - 1}};
enum { SEQUENCES = COUNT_OF(rounds) };

typedef struct {
    session on;
    uint32_t pages[SEQUENCES][TABLE_PAGES];
} side;

// A step as it is launched, and the same stretches of the text where it should run.
typedef struct {
    side *runner;
    step_sequence launched[SEQUENCES], meant[SEQUENCES];
    int32_t tokens[SEQUENCES][1 + DRAFTS];
} relayed_step;

typedef struct {
    fixture *source;
    judge *referee;
    const int32_t *text;
    side target, draft;
    relayed_step steps[STEPS];
} trial;

static uint32_t slot_of(const trial *self, const side *owner, uint32_t index) {
    return owner == &self->draft ? SEQUENCES - 1 - index : index;
}

// Where the second step of the target starts.
static uint32_t newest_position(uint32_t index) { return rounds[index].start + 1 + rounds[index].accepted; }

static status open_side(trial *self, side *own, const target *where) {
    step_limits limits = {SEQUENCES, TABLE_PAGES * PAGE_TOKENS, SEQUENCES * (1 + DRAFTS),
                          TABLE_PAGES * PAGE_TOKENS};
    TRY(session_open(&own->on, self->source, where, &limits, SEQUENCES * TABLE_PAGES));
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        for (uint32_t page = 0; page < TABLE_PAGES; page++) own->pages[i][page] = session_take_page(&own->on);
    }
    return STATUS_OK;
}

static status cache_text(const trial *self, const side *own) {
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        uint32_t slot = slot_of(self, own, i);
        own->on.compute->set_slot(own->on.main, slot, &self->source->test.settings, self->text, 0);
        uint32_t length = own == &self->draft ? newest_position(i) - 1 : rounds[i].start;
        step_sequence cached = {slot, 0, length, 0, self->text, .pages = own->pages[i]};
        if (length > 0)
            TRY(session_run(&own->on, own->on.main, &(step){&cached, .sequence_count = 1}, &(step_result){}));
    }
    return STATUS_OK;
}

// Spells the tokens out, and returns them for the caller to change.
static int32_t *add_sequence(trial *self, relayed_step *next, uint32_t index, uint32_t start,
                             uint32_t token_count, uint32_t output_count) {
    side *own = next->runner;
    step_sequence meant = {
        .slot = slot_of(self, own, index),
        .start = start,
        .token_count = token_count,
        .output_count = output_count,
        .tokens = next->tokens[index],
        .pages = own->pages[index],
        .forced = self->text + start + token_count - output_count + 1,
        .partner_slot = slot_of(self, own == &self->draft ? &self->target : &self->draft, index)};
    next->launched[index] = next->meant[index] = meant;
    if (next > self->steps) {
        next->launched[index].unverified = DRAFTS;
        next->launched[index].start += DRAFTS - rounds[index].accepted;
    }
    return memcpy(next->tokens[index], self->text + start, token_count * sizeof *self->text);
}

static void plan_sequence(trial *self, uint32_t index) {
    uint32_t newest = newest_position(index), accepted = rounds[index].accepted;
    int32_t *tokens = add_sequence(self, &self->steps[0], index, rounds[index].start, 1 + DRAFTS, 1 + DRAFTS);
    // The drafts after the wrong one match their draws, and must be rejected all the same.
    if (accepted < DRAFTS) tokens[1 + accepted] = tokens[1 + accepted] == 0;

    tokens = add_sequence(self, &self->steps[1], index, newest - 1, 2, 1);
    tokens[0] = tokens[1] = TOKEN_FROM_PARTNER;
    for (uint32_t i = 1; i < NEXT_DRAFTS; i++)
        *add_sequence(self, &self->steps[1 + i], index, newest + i, 1, 1) = TOKEN_LAST_DRAWN;

    tokens = add_sequence(self, &self->steps[STEPS - 1], index, newest, 1 + NEXT_DRAFTS, 1 + NEXT_DRAFTS);
    tokens[0] = TOKEN_LAST_DRAWN;
    // The others stand for drafts from lookup.
    for (uint32_t i = 1; index % 3 != 1 && i <= NEXT_DRAFTS; i++) tokens[i] = TOKEN_FROM_PARTNER;
}

static status check_fed(const trial *self, const relayed_step *ended, const step_result *result) {
    for (uint32_t i = 0, row = 0; i < SEQUENCES; row += ended->meant[i++].output_count) {
        const step_sequence *meant = &ended->meant[i];
        const int32_t *wanted = self->text + meant->start + meant->token_count - meant->output_count;
        if (meant->tokens[meant->token_count - 1] == TOKEN_FROM_PARTNER &&
            memcmp(result->fed + row, wanted, meant->output_count * sizeof *wanted) != 0)
            return fail(STATUS_DATA_LOSS, "sequence %u was fed other tokens", i);
    }
    return STATUS_OK;
}

static status check_step(trial *self, const relayed_step *next) {
    bool ended = false;
    step_result result;
    TRY(next->runner->on.compute->poll(next->runner->on.main, true, &ended, &result));
    ASSERT(ended);
    if (next == self->steps) return STATUS_OK;
    TRY(check_fed(self, next, &result));
    return judge_logits(self->referee, &(step){next->meant, .sequence_count = SEQUENCES}, &result);
}

static status run_rounds(trial *self, const target *where) {
    TRY(open_side(self, &self->target, where));
    TRY(open_side(self, &self->draft, where));
    TRY(where->compute->pair(self->draft.on.main, self->target.on.main));
    TRY(cache_text(self, &self->target));
    TRY(cache_text(self, &self->draft));
    for (uint32_t i = 0; i < STEPS; i++)
        self->steps[i].runner = i % (STEPS - 1) ? &self->draft : &self->target;
    for (uint32_t i = 0; i < SEQUENCES; i++) plan_sequence(self, i);
    for (relayed_step *next = self->steps; next < self->steps + STEPS; next++)
        TRY(where->compute->launch(next->runner->on.main,
                                   &(step){next->launched, SEQUENCES, .want_logits = true}));
    for (uint32_t i = 0; i < STEPS; i++) {
        status verdict = check_step(self, &self->steps[i]);
        if (verdict != STATUS_OK) return fail(verdict, "step %u: %s", i, status_message());
    }
    return STATUS_OK;
}

void check_relay(const kernel_case *test, const target *targets, size_t target_count, report *out) {
    fixture *source = fixture_create(test);
    judge *referee = judge_create(source);
    trial *self = FIXTURE_ARRAY(source, trial, 1);
    for (size_t i = 0; i < target_count; i++) {
        *self = (trial){source, referee, .text = reference_text(referee->expected)};
        judge_begin(referee, &targets[i]);
        report_result(out, test, &targets[i], run_rounds(self, &targets[i]));
        session_close(&self->target.on);
        session_close(&self->draft.on);
    }
    fixture_destroy(source);
}
