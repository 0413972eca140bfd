#include "tests/kernels/judge.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/buffer.h"
#include "kernels/cpu/cpu.h"

enum { OUTLIER_FACTOR = 7 };  // one value may be off by this many times a row's tolerance

// Some of a step's tokens.
typedef struct {
    uint32_t count;
    uint32_t positions[MOST_STEP_TOKENS], indices[MOST_STEP_TOKENS];
} token_list;

// The error of a row, relative to its size, that rounding inputs and KV can explain: about twice the largest
// seen. Dropping one of 576 columns' nine blocks gives 0.33, and any misplaced value about 1.
static double tolerance_for(const kernel_case *test) {
    const double input_noise[] = {[WEIGHTS_BF16] = 0.004,
                                  [WEIGHTS_FP8] = 0.055,
                                  [WEIGHTS_INT8] = 0.028,
                                  [WEIGHTS_INT4] = 0.03,
                                  [WEIGHTS_GROUPED] = 0.009};
    double first = input_noise[test->first], second = input_noise[test->second];
    double kv = test->kv == KV_INT8 ? 0.045 : 0.02;
    // Routes' weights come from rounded inputs, and a tap of gated values has rare large ones.
    double other = test->features & WITH_TAPS ? 0.018 : test->experts > 0 ? 0.01 : 0;
    switch (test->body) {
        case BODY_HEAD: return 1.3 * first;
        case BODY_MLP: return hypot(hypot(1.8 * first, second), other);
        case BODY_ATTENTION: return hypot(hypot(3 * first, second), kv);
        default: return (test->experts > 0 ? 1.4 : 1) * hypot(hypot(2 * first, second), 0.0225);
    }
}

static uint64_t digest_of(const float *logits, size_t count) {
    uint64_t digest = 1;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &logits[i], sizeof bits);
        digest = (digest + bits) * 0x9e3779b97f4a7c15ULL;
    }
    return digest;
}

typedef struct {
    double error;  // infinite for NaN
    uint32_t worst_column;
} row_error;

static row_error compare_row(const float *got, const double *wanted, uint32_t count) {
    double size = 0, squares = 0, worst = -1;
    uint32_t worst_column = 0;
    for (uint32_t i = 0; i < count; i++) {
        double miss = isfinite(got[i]) ? fabs(got[i] - wanted[i]) : INFINITY;
        size += wanted[i] * wanted[i];
        squares += miss * miss;
        if (miss > worst) worst = miss, worst_column = i;
    }
    return (row_error){MAX(sqrt(squares / size), worst / sqrt(size / count) / OUTLIER_FACTOR), worst_column};
}

// Scores have a deviation near 1. A router on the embedding sees only its own input's rounding, which moves
// a lead by about 0.003; a later one also sees the error of the layers before it.
static double route_margin_for(const kernel_case *test) {
    return test->body == BODY_LAYERS ? 2.5 * tolerance_for(test) : 0.02;
}

judge *judge_create(fixture *source) {
    judge *self = FIXTURE_ARRAY(source, judge, 1);
    self->source = source;
    self->tolerance = tolerance_for(&source->test);
    self->expected = reference_create(source, route_margin_for(&source->test));
    for (size_t i = 0; i < COUNT_OF(self->digests); i++)
        self->digests[i] = FIXTURE_ARRAY(source, uint64_t, source->test.context);
    if (fixture_has(source, WITH_TAPS))
        self->residual = FIXTURE_ARRAY(source, float, (size_t)MOST_STEP_TOKENS * source->code.hidden);
    return self;
}

void judge_begin(judge *self, const target *where) {
    bool on_cpu = where->compute == &baton_cpu_backend;
    self->known_digests = on_cpu ? self->digests[where->options.portable_kernels] : NULL;
    self->largest_error = 0;
    self->digest = self->counted_steps = 0;
    memset(self->route_counts, 0, sizeof self->route_counts);
}

// Also has the reference compute them.
static void list_tokens(const judge *self, const step *batch, bool outputs_only, token_list *list) {
    list->count = 0;
    for (uint32_t i = 0, index = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        for (uint32_t j = 0; j < sequence->token_count; j++, index++) {
            if (outputs_only && j + sequence->output_count < sequence->token_count) continue;
            list->positions[list->count] = sequence->start + j;
            list->indices[list->count++] = index;
        }
    }
    reference_compute(self->expected, list->positions, list->count);
}

static void expect_routes(judge *self, const token_list *tokens) {
    const program *code = &self->source->code;
    const uint64_t *before = self->route_counts[self->counted_steps++ % RECENT_STEPS];
    uint64_t *counts =
        memcpy(self->route_counts[self->counted_steps % RECENT_STEPS], before, sizeof self->route_counts[0]);
    for (uint32_t layer = 0; layer < code->kv.layers; layer++) {
        for (uint32_t i = 0; i < tokens->count; i++) {
            const uint32_t *routes = reference_routes(self->expected, tokens->positions[i], layer);
            for (uint32_t j = 0; routes && j < code->active_experts; j++)
                counts[layer * code->experts + routes[j]]++;
        }
    }
}

status judge_run(judge *self, const session *on, executor *runner, step batch, step_result *result) {
    size_t hidden = self->source->code.hidden;
    bool counted = self->source->code.experts > 0 && runner == on->main;
    token_list tokens = {};
    if (counted || self->residual) list_tokens(self, &batch, false, &tokens);
    if (counted) expect_routes(self, &tokens);
    for (size_t i = 0; self->residual && i < tokens.count; i++) {
        const double *embedding = reference_row(self->expected, tokens.positions[i], ROW_EMBEDDING);
        for (size_t j = 0; j < hidden; j++) self->residual[i * hidden + j] = (float)embedding[j];
    }
    batch.residual = self->residual;
    return session_run(on, runner, &batch, result);
}

// Adds the position's experts to the status message.
static status name_routes(const judge *self, uint32_t position) {
    buffer text = {};
    buffer_append_text(&text, status_message());
    for (uint32_t layer = 0; layer < self->source->code.kv.layers; layer++) {
        const uint32_t *routes = reference_routes(self->expected, position, layer);
        if (routes) buffer_format(&text, "; layer %u routes it to", layer);
        for (uint32_t i = 0; routes && i < self->source->code.active_experts; i++)
            buffer_format(&text, " %u", routes[i]);
    }
    status verdict = fail(STATUS_DATA_LOSS, "%s", text.bytes);
    buffer_free(&text);
    return verdict;
}

static status compare_rows(judge *self, const token_list *tokens, uint32_t name, const float *rows,
                           size_t width) {
    uint32_t wrong_rows = 0, first_wrong = 0, last_wrong = 0;
    row_error first = {};
    for (uint32_t row = 0; row < tokens->count; row++) {
        row_error found = compare_row(rows + row * width,
                                      reference_row(self->expected, tokens->positions[row], name), width);
        self->largest_error = MAX(self->largest_error, found.error);
        if (found.error <= self->tolerance) continue;
        last_wrong = row;
        if (wrong_rows++ == 0) first = found, first_wrong = row;
    }
    if (wrong_rows == 0) return STATUS_OK;
    uint32_t position = tokens->positions[first_wrong];
    status_set_message(
        "%u of %u rows, from %u to %u; the first (token %u of the step, position %u) has error %.3g > %.3g, "
        "column %u is %.4g not %.4g",
        wrong_rows, tokens->count, first_wrong, last_wrong, tokens->indices[first_wrong], position,
        first.error, self->tolerance, first.worst_column, rows[first_wrong * width + first.worst_column],
        reference_row(self->expected, position, name)[first.worst_column]);
    return name_routes(self, position);
}

static status compare_taps(judge *self, const token_list *tokens, const step_result *result) {
    const program *code = &self->source->loaded;
    if (!result->inputs || !result->residual) return fail(STATUS_DATA_LOSS, "the result has no taps");
    for (uint32_t i = 0; i < code->op_count; i++) {
        const op *each = &code->ops[i];
        if (!result->inputs[i] != (each->weights.part_count == 0))
            return fail(STATUS_DATA_LOSS, "inputs[%u] should %sbe NULL", i, result->inputs[i] ? "" : "not ");
        if (result->inputs[i] && compare_rows(self, tokens, each - self->source->ops, result->inputs[i],
                                              each->weights.columns) != STATUS_OK)
            return fail(STATUS_DATA_LOSS, "inputs[%u]: %s", i, status_message());
    }
    if (compare_rows(self, tokens, ROW_RESIDUAL, result->residual, code->hidden) == STATUS_OK)
        return STATUS_OK;
    return fail(STATUS_DATA_LOSS, "residual: %s", status_message());
}

static uint32_t count_changed_rows(const judge *self, const token_list *tokens, const float *rows,
                                   size_t width) {
    uint32_t changed = 0;
    for (size_t row = 0; row < tokens->count; row++) {
        uint64_t *known = &self->known_digests[tokens->positions[row]],
                 digest = digest_of(rows + row * width, width);
        if (*known == 0) *known = digest;
        changed += *known != digest;
    }
    return changed;
}

// Every rank of a group comes through here with the same steps, whatever its verdict.
status judge_step(judge *self, const session *on, step batch) {
    bool taps = self->residual != NULL;
    size_t width = taps ? self->source->code.hidden : self->source->code.vocabulary;
    token_list tokens = {};
    list_tokens(self, &batch, !taps, &tokens);
    batch.want_logits = !taps;
    step_result result;
    TRY(judge_run(self, on, on->main, batch, &result));
    ASSERT(result.output_count == (taps ? 0 : tokens.count));
    status verdict = taps ? compare_taps(self, &tokens, &result)
                          : compare_rows(self, &tokens, ROW_LOGITS, result.logits, width);
    const float *rows = taps ? result.residual : result.logits;
    if (!rows) return verdict;

    uint64_t digest = digest_of(rows, tokens.count * width);
    self->digest = mix64(self->digest + digest);
    if (self->known_digests) {
        uint32_t changed = count_changed_rows(self, &tokens, rows, width);
        if (verdict != STATUS_OK || changed == 0) return verdict;
        return fail(STATUS_DATA_LOSS, "the bits of %u rows depend on the batch, threads or instruction set",
                    changed);
    }
    TRY(judge_run(self, on, on->main, batch, &result));
    if (verdict != STATUS_OK ||
        digest == digest_of(taps ? result.residual : result.logits, tokens.count * width))
        return verdict;
    return fail(STATUS_DATA_LOSS, "a second run gave other bits");
}

status judge_logits(judge *self, const step *meant, const step_result *result) {
    token_list tokens = {};
    list_tokens(self, meant, true, &tokens);
    ASSERT(result->output_count == tokens.count);
    return compare_rows(self, &tokens, ROW_LOGITS, result->logits, self->source->code.vocabulary);
}

status judge_route_counts(const judge *self, const session *on) {
    const program *code = &self->source->code;
    if (code->experts == 0 || fixture_has(self->source, WITH_ROUTER_ALONE)) return STATUS_OK;
    uint64_t counts[COUNT_OF(self->route_counts[0])] = {};
    on->compute->count_routes(on->main, counts);
    for (size_t i = 0; i < RECENT_STEPS; i++) {
        if (memcmp(counts, self->route_counts[i], sizeof counts) == 0) return STATUS_OK;
    }
    const uint64_t *wanted = self->route_counts[self->counted_steps % RECENT_STEPS];
    uint32_t i = 0;
    while (counts[i] == wanted[i]) i++;
    return fail(STATUS_DATA_LOSS,
                "count_routes() fits none of the last %d steps: layer %u, expert %u has %llu, not %llu",
                RECENT_STEPS, i / code->experts, i % code->experts, (unsigned long long)counts[i],
                (unsigned long long)wanted[i]);
}

status judge_measure(const judge *self, const session *on, const step_limits *limits) {
    const uint32_t bits[] = {[WEIGHTS_BF16] = 16,
                             [WEIGHTS_FP8] = 8,
                             [WEIGHTS_INT8] = 8,
                             [WEIGHTS_INT4] = 4,
                             [WEIGHTS_GROUPED] = 4};
    const program *code = &self->source->loaded;
    uint64_t least_bytes = 0, total_bytes = 0, weight_bytes = 0;
    for (const op *each = code->ops; each < code->ops + code->op_count; each++) {
        uint64_t matrices = each->kind != OP_EMBED && each->weights.part_count > 0;
        for (uint32_t i = 0; each->experts && i < code->experts; i++)
            matrices += each->experts[i].part_count > 0;
        least_bytes += matrices * each->weights.rows * each->weights.columns * bits[each->weights.format] / 8;
    }
    on->compute->measure(on->device, code, limits, &total_bytes, &weight_bytes);
    if (least_bytes <= weight_bytes && weight_bytes < total_bytes) return STATUS_OK;
    return fail(STATUS_DATA_LOSS, "measure() gives %llu bytes of %llu to weights that need %llu",
                (unsigned long long)weight_bytes, (unsigned long long)total_bytes,
                (unsigned long long)least_bytes);
}
