#include "kernels/cpu/forward.h"

#include <math.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/compute/formats.h"
#include "kernels/cpu/collectives.h"
#include "kernels/cpu/experts.h"

typedef struct {
    forward *self;
    const loaded_op *op;
} op_job;

typedef struct {
    forward *self;
    const loaded_op *op;
    const float *source;  // [token][columns]
    uint32_t token_count, block_tokens;
    product product;
} product_job;

static uint32_t group_size(const program *shape) { return shape->query_heads / shape->kv.kv_heads; }
static size_t query_width(const program *shape) { return (size_t)shape->query_heads * shape->kv.head_size; }
static size_t key_width(const program *shape) { return (size_t)shape->kv.kv_heads * shape->kv.head_size; }
static size_t projected_width(const program *shape) { return query_width(shape) + 2 * key_width(shape); }

static int32_t *slot_history(const forward *self, uint32_t slot) {
    return self->histories + (size_t)slot * self->limits.context;
}

void forward_lay_out(forward *self, uint32_t team_size, layout *memory) {
    const program *shape = &self->code.shape;
    size_t tokens = self->limits.tokens, sequences = self->limits.sequences, outputs = self->limits.outputs;
    size_t slots = outputs > 0 ? sequences : 0, widest = program_widest_input(shape);
    self->logits_stride = outputs > 0 ? ROUND_UP(shape->vocabulary, WIDTH_UNIT) : 0;
    self->scratch_bytes = 2 * MAX(widest, self->logits_stride) * sizeof(float);
    self->share_stride = ROUND_UP(rank_vocabulary(shape), WIDTH_UNIT);
    size_t share_floats = MAX(tokens * shape->hidden, shape->ranks * outputs * self->share_stride);

    self->tokens = LAYOUT_ARRAY(memory, int32_t, tokens);
    self->positions = LAYOUT_ARRAY(memory, uint32_t, tokens);
    self->outputs = LAYOUT_ARRAY(memory, output_row, outputs);
    self->page_spans = LAYOUT_ARRAY(memory, span, tokens / PAGE_TOKENS + 2 * sequences);
    self->query_spans =
        LAYOUT_ARRAY(memory, span, tokens * group_size(shape) / self->kernels->tile_rows + sequences);
    self->scratch = layout_take(memory, team_size * self->scratch_bytes);
    self->uses = LAYOUT_ARRAY(memory, uint32_t, (size_t)team_size * self->logits_stride);
    self->input.scales = LAYOUT_ARRAY(memory, float, tokens);
    self->input.sums = LAYOUT_ARRAY(memory, int32_t, tokens);
    self->input.tiles =
        layout_take(memory, ROUND_UP(tokens, self->kernels->tile_rows) * widest * sizeof(float));
    self->turns = LAYOUT_ARRAY(memory, float, (tokens * shape->kv.head_size));
    self->residual = LAYOUT_ARRAY(memory, float, (tokens * shape->hidden));
    self->projected = LAYOUT_ARRAY(memory, float, (tokens * projected_width(shape)));
    self->query = LAYOUT_ARRAY(memory, float, (tokens * query_width(shape)));
    self->mixed = LAYOUT_ARRAY(memory, float, (tokens * query_width(shape)));
    self->gated = LAYOUT_ARRAY(memory, float, (tokens * shape->ffn));
    self->logits = LAYOUT_ARRAY(memory, float, (outputs * self->logits_stride));
    self->slots = LAYOUT_ARRAY(memory, slot_state, slots);
    self->histories = LAYOUT_ARRAY(memory, int32_t, (slots * self->limits.context));
    self->shares = LAYOUT_ARRAY(memory, float, shape->ranks > 1 ? share_floats : 0);
    experts_lay_out(self, memory);
}

void slot_state_assign(slot_state *self, const sampler *settings) {
    ASSERT(settings->stop_token_count <= MAX_STOP_TOKENS && settings->bias_count <= MAX_LOGIT_BIASES);
    ASSERT(settings->top_logprobs <= MAX_TOP_LOGPROBS);
    self->settings = *settings;
    self->settings.stop_tokens = self->stop_tokens;
    self->settings.biases = self->biases;
    for (uint32_t i = 0; i < settings->stop_token_count; i++) self->stop_tokens[i] = settings->stop_tokens[i];
    for (uint32_t i = 0; i < settings->bias_count; i++) self->biases[i] = settings->biases[i];
}

void forward_set_slot(forward *self, uint32_t slot, const sampler *settings, const int32_t *history,
                      uint32_t history_length) {
    uint32_t vocabulary = self->code.shape.vocabulary;
    for (uint32_t i = 0; i < settings->stop_token_count; i++)
        ASSERT((uint32_t)settings->stop_tokens[i] < vocabulary);
    for (uint32_t i = 0; i < settings->bias_count; i++)
        ASSERT((uint32_t)settings->biases[i].token < vocabulary);
    for (uint32_t i = 0; i < history_length; i++) ASSERT((uint32_t)history[i] < vocabulary);
    slot_state_assign(&self->slots[slot], settings);
    memcpy(slot_history(self, slot), history, history_length * sizeof(int32_t));
}

slot_view forward_view_slot(const forward *self, uint32_t slot) {
    ASSERT(slot < self->limits.sequences);
    return (slot_view){&self->slots[slot].draws, slot_history(self, slot)};
}

static void add_tokens(forward *self, const step_sequence *sequence) {
    uint32_t first_output = sequence->token_count - sequence->output_count;
    for (uint32_t i = 0; i < sequence->token_count; i++) {
        int32_t token = self->tapped ? 0 : sequence->tokens[i];
        if (self->limits.outputs > 0) slot_history(self, sequence->slot)[sequence->start + i] = token;
        ASSERT(self->tapped || (uint32_t)token < self->code.shape.vocabulary);
        if (i >= first_output) {
            self->outputs[self->output_count++] = (output_row){sequence, i - first_output, self->token_count};
        }
        self->tokens[self->token_count] = token;
        self->positions[self->token_count++] = sequence->start + i;
    }
}

static void add_spans(forward *self, const step_sequence *sequence, uint32_t first_token) {
    for (uint32_t first = 0, count = 0; first < sequence->token_count; first += count) {
        count = MIN(sequence->token_count - first, PAGE_TOKENS - (sequence->start + first) % PAGE_TOKENS);
        self->page_spans[self->page_span_count++] = (span){sequence, first_token, first, count};
    }
    uint32_t rows = sequence->token_count * group_size(&self->code.shape),
             tile_rows = self->kernels->tile_rows;
    for (uint32_t first = 0; first < rows; first += tile_rows) {
        self->query_spans[self->query_span_count++] =
            (span){sequence, first_token, first, MIN(tile_rows, rows - first)};
    }
}

// Works out the token's RoPE angles, which every layer shares.
static void find_turns(void *context, uint32_t token, uint32_t member) {
    (void)member;
    const forward *self = context;
    const program *shape = &self->code.shape;
    uint32_t half = shape->kv.head_size / 2;
    float *turn = self->turns + (size_t)token * shape->kv.head_size;
    for (uint32_t i = 0; i < half; i++) {
        float angle = (float)self->positions[token] * shape->rope_frequencies[i];
        turn[i] = cosf(angle) * shape->rope_magnitude;
        turn[half + i] = sinf(angle) * shape->rope_magnitude;
    }
}

void forward_begin(forward *self, const step *batch, step_outputs results) {
    self->results = results;
    self->tapped = batch->residual != NULL;
    ASSERT(self->tapped == (self->code.ops[0].kind != OP_EMBED));
    self->token_count = self->output_count = self->page_span_count = self->query_span_count = 0;
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        add_spans(self, &batch->sequences[i], self->token_count);
        add_tokens(self, &batch->sequences[i]);
    }
    if (self->tapped)
        memcpy(self->residual, batch->residual, sizeof(float) * self->token_count * self->code.shape.hidden);
    if (self->code.shape.rope_frequencies) forward_run_light_tasks(self, self->token_count, find_turns, self);
}

static void embed_token(void *context, uint32_t token, uint32_t member) {
    (void)member;
    const op_job *job = context;
    const program *shape = &job->self->code.shape;
    const uint16_t *embedding = job->op->embeddings + (size_t)job->self->tokens[token] * shape->hidden;
    float *residual = job->self->residual + (size_t)token * shape->hidden;
    for (uint32_t i = 0; i < shape->hidden; i++) residual[i] = bf16_to_float(embedding[i]);
}

static void pack_token(void *context, uint32_t token, uint32_t member) {
    const product_job *job = context;
    const forward *self = job->self;
    const packed_matrix *weights = &job->op->weights;
    size_t row = job->op->kind == OP_LOGITS ? self->outputs[token].token : token;
    const float *values = job->source + row * weights->columns, *gain = job->op->gain;
    float epsilon = self->code.shape.norm_epsilon;
    self->kernels->pack_input(weights, values, gain, epsilon, &self->input, token,
                              forward_scratch(self, member));

    float *tap = self->tapped ? self->results.inputs[job->op - self->code.ops] : NULL;
    if (tap && gain)
        self->kernels->normalize(tap + row * weights->columns, values, gain, epsilon, weights->columns);
    if (tap && !gain) memcpy(tap + row * weights->columns, values, sizeof(float) * weights->columns);
}

static void multiply_panel(void *context, uint32_t task, uint32_t member) {
    (void)member;
    const product_job *job = context;
    uint32_t panel_count = job->op->weights.panel_count, first = task / panel_count * job->block_tokens;
    job->self->kernels->multiply(&job->product, task % panel_count, first,
                                 MIN(job->block_tokens, job->token_count - first));
}

// Returns the time at which the input was ready.
static int64_t run_product(forward *self, const loaded_op *operation, const float *source, float *output,
                           size_t output_stride) {
    const packed_matrix *weights = &operation->weights;
    product_job job = {
        .self = self,
        .op = operation,
        .source = source,
        .token_count = operation->kind == OP_LOGITS ? self->output_count : self->token_count,
        .product = {weights, self->input, output, output_stride, .accumulate = output == self->residual},
    };
    forward_run_light_tasks(self, job.token_count, pack_token, &job);
    int64_t ready_us = clock_now_us();
    if (job.token_count == 0) return ready_us;

    job.block_tokens = forward_block_tokens(self, job.token_count, weights->columns);
    team_run(self->workers, DIVIDE_UP(job.token_count, job.block_tokens) * weights->panel_count,
             multiply_panel, &job);
    return ready_us;
}

static kv_head find_head(const forward *self, uint32_t layer, uint32_t head) {
    const program *shape = &self->code.shape;
    return (kv_head){
        .format = shape->kv.format,
        .head_size = shape->kv.head_size,
        .group = group_size(shape),
        .first_block = pool_block(self->pages, layer, 0, head),
        .page_stride = self->pages->shape.kv_heads * self->pages->block_bytes,
    };
}

static const float *offset_or_null(const float *values, size_t offset) {
    return values ? values + offset : NULL;
}

// Finishes one KV head and its queries, for the tokens of one page.
static void finish_heads(void *context, uint32_t task, uint32_t member) {
    (void)member;
    const forward *self = ((const op_job *)context)->self;
    const loaded_op *operation = ((const op_job *)context)->op;
    const program *shape = &self->code.shape;
    const span *tokens = &self->page_spans[task / shape->kv.kv_heads];
    kv_head head = find_head(self, operation->layer, task % shape->kv.kv_heads);
    size_t head_offset = (size_t)(task % shape->kv.kv_heads) * head.head_size;
    size_t key_offset = (operation->kind == OP_QKV ? query_width(shape) : 0) + head_offset;
    size_t value_offset = key_offset + key_width(shape);
    head_recipe key = {offset_or_null(operation->bias, key_offset), operation->key_gain, NULL,
                       offset_or_null(operation->key_equalizer, head_offset), shape->norm_epsilon};
    head_recipe value = {.bias = offset_or_null(operation->bias, value_offset)};

    for (uint32_t i = tokens->first; i < tokens->first + tokens->count; i++) {
        size_t token = tokens->first_token + i;
        uint32_t position = self->positions[token];
        float *projected = self->projected + token * projected_width(shape);
        key.turn = self->turns + token * head.head_size;
        self->kernels->store_kv(&head, &key, &value, projected + key_offset, projected + value_offset,
                                tokens->sequence->pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        for (size_t j = 0; operation->kind == OP_QKV && j < head.group; j++) {
            size_t offset = head_offset * head.group + j * head.head_size;
            head_recipe query = {offset_or_null(operation->bias, offset), operation->query_gain, key.turn,
                                 key.equalizer, key.norm_epsilon};
            self->kernels->finish_query(&head, &query, projected + offset,
                                        self->query + token * query_width(shape) + offset);
        }
    }
}

static void attend_tile(void *context, uint32_t task, uint32_t member) {
    (void)member;
    const forward *self = ((const op_job *)context)->self;
    const loaded_op *operation = ((const op_job *)context)->op;
    const span *rows = &self->query_spans[task % self->query_span_count];
    uint32_t head = task / self->query_span_count;
    attention job = {
        .head = find_head(self, operation->layer, head),
        .pages = rows->sequence->pages,
        .start = rows->sequence->start,
        .window = operation->window,
        .token_stride = query_width(&self->code.shape),
    };
    size_t offset = rows->first_token * job.token_stride + (size_t)head * job.head.group * job.head.head_size;
    job.queries = self->query + offset;
    job.mixed = self->mixed + offset;
    self->kernels->attend(&job, rows->first, rows->count);
}

static void sample_output(void *context, uint32_t index, uint32_t member) {
    const forward *self = context;
    const output_row *output = &self->outputs[index];
    const step_sequence *sequence = output->sequence;
    slot_state *slot = &self->slots[sequence->slot];
    uint32_t vocabulary = self->code.shape.vocabulary;
    sample_row row = {
        .settings = &slot->settings,
        .history = slot_history(self, sequence->slot),
        .position = self->positions[output->token] + 1,
        .vocabulary = vocabulary,
        .mask = sequence->masks ? sequence->masks + (size_t)output->index * DIVIDE_UP(vocabulary, 32) : NULL,
        .logits = self->logits + (size_t)index * self->logits_stride,
        .scores = forward_scratch(self, member),
        .masses = (float *)forward_scratch(self, member) + self->logits_stride,
        .uses = self->uses + (size_t)member * self->logits_stride,
    };
    int32_t token = sequence->forced ? sequence->forced[output->index] : -1;
    if (token < 0) token = self->kernels->draw(&row);
    ASSERT((uint32_t)token < vocabulary);
    self->results.tokens[index] = token;
    self->results.fed[index] = self->tokens[output->token];
    slot_draws_record(&slot->draws, row.position, sequence->output_count - 1 - output->index, token);
    if (slot->settings.want_logprobs) self->kernels->score(&row, token, &self->results.logprobs[index]);
}

// Whether the ranks will combine what this operation yields.
static bool is_shared(const forward *self, const loaded_op *operation) {
    const loaded_op *next = operation + 1;
    return self->code.shape.ranks > 1 && next < self->code.ops + self->code.shape.op_count &&
           (next->kind == OP_ALL_REDUCE || next->kind == OP_ALL_GATHER);
}

// Returns the time at which the input was ready.
static int64_t add_to_residual(forward *self, const loaded_op *operation) {
    size_t hidden = self->code.shape.hidden;
    float *sums = is_shared(self, operation) ? self->shares : self->residual;
    if (operation->kind != OP_EXPERT_DOWN)
        return run_product(self, operation, operation->kind == OP_DOWN ? self->gated : self->mixed, sums,
                           hidden);
    if (sums == self->shares) memset(sums, 0, self->token_count * hidden * sizeof(float));
    return experts_down(self, operation, sums);
}

static float *logits_share(const forward *self, size_t rank, size_t row) {
    return self->shares + (rank * self->output_count + row) * self->share_stride;
}

static int64_t find_logits(forward *self, const loaded_op *operation) {
    if (!is_shared(self, operation))
        return run_product(self, operation, self->residual, self->logits, self->logits_stride);
    return run_product(self, operation, self->residual, logits_share(self, self->code.shape.rank, 0),
                       self->share_stride);
}

static void add_sum(void *context, uint32_t token, uint32_t member) {
    (void)member;
    const forward *self = context;
    size_t hidden = self->code.shape.hidden;
    self->kernels->add_scaled(self->residual + token * hidden, self->shares + token * hidden, 1, hidden);
}

static status reduce_residual(forward *self) {
    if (self->code.shape.ranks <= 1) return STATUS_OK;
    TRY(collective_sum(&self->links, self->shares, (size_t)self->token_count * self->code.shape.hidden));
    forward_run_light_tasks(self, self->token_count, add_sum, self);
    return STATUS_OK;
}

static void join_logits(void *context, uint32_t row, uint32_t member) {
    (void)member;
    const forward *self = context;
    size_t vocabulary = self->code.shape.vocabulary, width = rank_vocabulary(&self->code.shape);
    for (size_t first = 0; first < vocabulary; first += width) {
        memcpy(self->logits + (size_t)row * self->logits_stride + first,
               logits_share(self, first / width, row), MIN(width, vocabulary - first) * sizeof(float));
    }
}

static status gather_logits(forward *self) {
    if (self->code.shape.ranks <= 1 || self->output_count == 0) return STATUS_OK;
    TRY(collective_gather(&self->links, self->shares, (size_t)self->output_count * self->share_stride));
    forward_run_light_tasks(self, self->output_count, join_logits, self);
    return STATUS_OK;
}

status forward_run_op(forward *self, uint32_t index) {
    const loaded_op *operation = &self->code.ops[index];
    const program *shape = &self->code.shape;
    op_job job = {self, operation};
    int64_t start_us = clock_now_us(), ready_us = start_us;
    switch (operation->kind) {
        case OP_EMBED: forward_run_light_tasks(self, self->token_count, embed_token, &job); break;
        case OP_QKV:
        case OP_KV:
            ready_us = run_product(self, operation, self->residual, self->projected, projected_width(shape));
            forward_run_light_tasks(self, self->page_span_count * shape->kv.kv_heads, finish_heads, &job);
            break;
        case OP_ATTENTION:
            team_run(self->workers, self->query_span_count * shape->kv.kv_heads, attend_tile, &job);
            break;
        case OP_GATE_UP:
            ready_us = run_product(self, operation, self->residual, self->gated, operation->weights.rows / 2);
            break;
        case OP_ROUTE:
            ready_us = run_product(self, operation, self->residual, self->experts.scores,
                                   self->experts.scores_stride);
            experts_route(self, operation);
            break;
        case OP_EXPERT_GATE_UP: ready_us = experts_gate_up(self, operation); break;
        case OP_ATTENTION_OUT:
        case OP_DOWN:
        case OP_EXPERT_DOWN: ready_us = add_to_residual(self, operation); break;
        case OP_ALL_REDUCE: TRY(reduce_residual(self)); break;
        case OP_LOGITS: ready_us = find_logits(self, operation); break;
        case OP_ALL_GATHER: TRY(gather_logits(self)); break;
        case OP_SAMPLE: team_run(self->workers, self->output_count, sample_output, self); break;
        default: ASSERT(false);
    }
    self->results.op_times[index] = (op_time){.prepare_ms = (float)(ready_us - start_us) / 1000,
                                              .main_ms = (float)(clock_now_us() - ready_us) / 1000};
    return STATUS_OK;
}
