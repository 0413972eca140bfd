// Every sequence is a stretch of one text. The text is cached first; a sequence shares its whole pages, and
// has fresh pages, full of NaN, for the rest.
#include <stdio.h>

#include "common/base/buffer.h"
#include "kernels/cpu/cpu.h"
#include "tests/kernels/judge.h"

static const uint32_t token_counts[] = {
    1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 100, 129, 256, 300, 700, MOST_STEP_TOKENS};
enum {
    MOST_SEQUENCES = 700,  // and the most tokens in a step, without WITH_LONG_STEPS
    MOST_CHUNKS = 24,
    CPU_COUNT_STRIDE = 4,       // on the CPU, successive cases take turns at the counts
    EMULATED_COUNT_STRIDE = 5,  // and likewise on an emulated GPU, up to these
    EMULATED_SEQUENCES = 17,
    EMULATED_TOKENS = 300,
    LONG_CONTEXT = 1000,  // beyond this, only the rows of a few chunks are checked
};

typedef struct {
    fixture *source;
    judge *referee;
    const int32_t *text;
    uint32_t table_length;

    // For the target in progress.
    session on;
    uint64_t random;
    uint32_t *text_pages, *tables;
    step_sequence sequences[MOST_SEQUENCES];
    uint32_t sequence_count;
    buffer failed_batches, first_failure;
} trial;

// Runs `sequences`. Only the backend's errors return; wrong numbers are noted, so that later batches run.
static status run_batch(trial *self, const char *kind, uint32_t token_count) {
    status verdict =
        judge_step(self->referee, &self->on, (step){self->sequences, .sequence_count = self->sequence_count});
    if (verdict == STATUS_OK) return STATUS_OK;
    if (verdict != STATUS_DATA_LOSS) return fail(verdict, "%s %u: %s", kind, token_count, status_message());
    if (self->failed_batches.length == 0) buffer_append_text(&self->first_failure, status_message());
    buffer_format(&self->failed_batches, "%s%u ", kind, token_count);
    return STATUS_OK;
}

static bool uses_kv(const trial *self) { return ops_through_last(&self->source->code, OP_QKV) > 0; }

static status cache(trial *self, const step_sequence *sequences, uint32_t count) {
    if (count == 0 || !uses_kv(self)) return STATUS_OK;
    step_result result;
    executor *writer = self->on.kv_only ? self->on.kv_only : self->on.main;
    return judge_run(self->referee, &self->on, writer, (step){sequences, .sequence_count = count}, &result);
}

static status cache_text(trial *self) {
    uint32_t length = self->source->test.context;
    for (uint32_t i = 0; i < self->table_length; i++) self->text_pages[i] = session_take_page(&self->on);
    for (uint32_t start = 0; start < length; start += MOST_SEQUENCES) {
        TRY(cache(self,
                  &(step_sequence){0, start, MIN(MOST_SEQUENCES, length - start), 0, self->text + start,
                                   .pages = self->text_pages},
                  1));
    }
    return STATUS_OK;
}

// Caches each sequence's tokens between the last whole page and its start.
static status cache_tails(trial *self) {
    step_sequence tails[MOST_SEQUENCES];
    uint32_t count = 0, tokens = 0;
    for (uint32_t i = 0; i < self->sequence_count; i++) {
        step_sequence tail = self->sequences[i];
        tail.token_count = tail.start % PAGE_TOKENS;
        tail.output_count = 0;
        tail.start -= tail.token_count;
        tail.tokens -= tail.token_count;
        if (tokens + tail.token_count > MOST_SEQUENCES) {
            TRY(cache(self, tails, count));
            count = tokens = 0;
        }
        if (tail.token_count > 0) tails[count++] = tail;
        tokens += tail.token_count;
    }
    return cache(self, tails, count);
}

static void add_sequence(trial *self, uint32_t start, uint32_t token_count, uint32_t output_count) {
    uint32_t *pages = self->tables + (size_t)self->sequence_count * self->table_length;
    for (uint32_t i = 0; i < DIVIDE_UP(start + token_count, PAGE_TOKENS); i++) {
        pages[i] =
            i < start / PAGE_TOKENS || !uses_kv(self) ? self->text_pages[i] : session_take_page(&self->on);
    }
    if (fixture_has(self->source, WITH_TAPS)) output_count = 0;
    uint32_t slot = MOST_SEQUENCES - 1 - self->sequence_count;
    self->sequences[self->sequence_count++] =
        (step_sequence){slot, start, token_count, output_count, self->text + start, .pages = pages};
}

// In a large batch most sequences start early in a page, which keeps their tails cheap.
static status run_single_tokens(trial *self, uint32_t count) {
    uint32_t length = self->source->test.context;
    self->sequence_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t start = i == 0 ? length - 1 : random_below(&self->random, length);
        if (i >= 16 && uses_kv(self) && length > PAGE_TOKENS) start -= start % PAGE_TOKENS / 4 * 4;
        add_sequence(self, start, 1, 1);
    }
    TRY(cache_tails(self));
    return run_batch(self, "s", count);
}

static status run_ragged_chunks(trial *self, uint32_t count) {
    uint32_t length = self->source->test.context;
    self->sequence_count = 0;
    for (uint32_t left = count, tokens = 0; left > 0; left -= tokens) {
        tokens = self->sequence_count < MOST_CHUNKS / 2 ? 1 + random_below(&self->random, left) : left;
        tokens = MIN(tokens, length);
        uint32_t start = self->sequence_count == 1 ? 0 : random_below(&self->random, length - tokens + 1);
        uint32_t outputs = self->sequence_count % 3 == 2 ? random_below(&self->random, tokens + 1) : tokens;
        add_sequence(self, start, tokens, length > LONG_CONTEXT ? MIN(outputs, 20) : outputs);
    }
    TRY(cache_tails(self));
    return run_batch(self, "r", count);
}

static status run_batches(trial *self, const target *where, size_t first_count, size_t count_stride) {
    bool longest_alone = where->emulated && fixture_has(self->source, WITH_EMULATED_LONG_STEP);
    size_t end_count = COUNT_OF(token_counts);
    if (longest_alone)
        first_count = end_count - 1;
    else if (where->emulated || !fixture_has(self->source, WITH_LONG_STEPS))
        end_count--;
    uint32_t page_count = self->table_length + 1, most_tokens = token_counts[end_count - 1];
    for (size_t i = first_count; uses_kv(self) && i < end_count; i += count_stride) {
        uint32_t chunks = MIN(token_counts[i], MOST_CHUNKS + token_counts[i] / self->source->test.context);
        page_count += MIN(token_counts[i], MOST_SEQUENCES) + token_counts[i] / PAGE_TOKENS + 2 * chunks;
    }
    step_limits limits = {MOST_SEQUENCES, most_tokens, fixture_has(self->source, WITH_TAPS) ? 0 : most_tokens,
                          self->table_length * PAGE_TOKENS};
    TRY(session_open(&self->on, self->source, where, &limits, page_count));
    for (uint32_t slot = 0; limits.outputs > 0 && slot < MOST_SEQUENCES; slot++) {
        self->on.compute->set_slot(self->on.main, slot, &self->source->test.settings, self->text, 0);
    }
    TRY(cache_text(self));
    if (where->emulated && first_count > 0) TRY(run_single_tokens(self, 1));  // which has kernels of its own
    for (size_t i = first_count; i < end_count; i += count_stride) {
        if (where->emulated && !longest_alone && token_counts[i] > EMULATED_TOKENS) break;
        if (token_counts[i] <= (where->emulated ? EMULATED_SEQUENCES : MOST_SEQUENCES))
            TRY(run_single_tokens(self, token_counts[i]));
        TRY(run_ragged_chunks(self, token_counts[i]));
    }
    if (self->failed_batches.length > 0)
        return fail(STATUS_DATA_LOSS, "%s- %s", self->failed_batches.bytes, self->first_failure.bytes);
    TRY(judge_route_counts(self->referee, &self->on));
    return judge_measure(self->referee, &self->on, &limits);
}

void check_forward(const kernel_case *test, const target *targets, size_t target_count, report *out) {
    fixture *source = fixture_create(test);
    if (test->ranks > 1) fixture_take_share(source, targets->rank);
    trial *self = FIXTURE_ARRAY(source, trial, 1);
    *self =
        (trial){source, judge_create(source), .table_length = DIVIDE_UP(source->test.context, PAGE_TOKENS)};
    self->text = reference_text(self->referee->expected);
    self->text_pages = FIXTURE_ARRAY(source, uint32_t, self->table_length);
    self->tables = FIXTURE_ARRAY(source, uint32_t, (size_t)MOST_SEQUENCES * self->table_length);

    for (size_t i = 0; i < target_count; i++) {
        const target *where = &targets[i];
        judge_begin(self->referee, where);
        self->random = source->random + i;
        size_t stride = where->compute == &baton_cpu_backend ? CPU_COUNT_STRIDE
                        : where->emulated                    ? EMULATED_COUNT_STRIDE
                                                             : 1;
        report_result(out, test, where, run_batches(self, where, (test - kernel_cases + i) % stride, stride));
        out->digest = self->referee->digest;
        if (out->verbose)
            printf("     %s/%s error %.4f of %.4f\n", where->name, test->name, self->referee->largest_error,
                   self->referee->tolerance);
        session_close(&self->on);
        buffer_free(&self->failed_batches);
        buffer_free(&self->first_failure);
    }
    fixture_destroy(source);
}
