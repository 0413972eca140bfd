#include "kernels/cuda/host/model.h"

#include "common/base/memory.h"
#include "kernels/cuda/host/step_upload.h"
#include "kernels/cuda/ops/heads.h"
#include "kernels/cuda/ops/input.h"
#include "kernels/cuda/ops/score.h"

// Up to this many tokens, products and attention have room for every split that their plans may want.
enum { SPLIT_TOKENS = 256, DEVICE_ALIGNMENT = 1024 };

uint32_t model_find_window(const device_model *self, uint32_t window) {
    uint32_t index = 0;
    while (index < self->window_count && self->windows[index] != window) index++;
    return index;
}

attention_setup model_attention_setup(const device_model *self, const gpu_traits *gpu, uint32_t window,
                                      attention_regime regime) {
    attention_setup setup = {.kv_heads = self->shape.kv.kv_heads,
                             .group = model_group(self),
                             .window = window,
                             .regime = regime,
                             .partial_rows = self->partial_rows};
    attention_fit(&setup, gpu, &self->shape.kv);
    return setup;
}

// What the matrices need between them: the most of each.
typedef struct {
    size_t input_bytes, scales, places;
    bool blas;
} matrix_needs;

static void add_needs(device_model *self, const device_op *operation, matrix_needs *needs) {
    const device_matrix *weights = &operation->weights;
    size_t tokens = self->limits.tokens, routes = tokens * self->shape.active_experts;
    size_t lines = tokens + MATMUL_MAX_TILE_TOKENS,
           split_rows = MAX(tokens, MATMUL_MAX_SPLITS * MIN(tokens, SPLIT_TOKENS));
    // cuBLASLt makes floats of BF16.
    size_t row_bytes =
        weights->rows *
        (!weights->tiled && weights->format == WEIGHTS_BF16 ? sizeof(float) : sizeof(uint16_t));
    size_t product_bytes = 0, gated_bytes = 0;
    if (operation->kind == OP_EXPERT_GATE_UP || operation->kind == OP_EXPERT_DOWN) {
        lines = routes + (size_t)operation->held_experts * MATMUL_MAX_EXPERT_TILE_TOKENS;
        needs->places = MAX(needs->places, lines);
    }
    if (operation->kind == OP_EXPERT_GATE_UP && operation->held_experts < self->shape.experts)
        self->experts.parcel_bytes = MAX(self->experts.parcel_bytes, route_parcel_bytes(weights));
    switch (operation->kind) {
        case OP_EMBED: break;
        case OP_LOGITS: self->logit_width = weights->rows * MAX(self->shape.ranks, 1); break;
        case OP_ROUTE: gated_bytes = split_rows * weights->rows * sizeof(float); break;
        case OP_EXPERT_GATE_UP: gated_bytes = lines * row_bytes / 2; break;
        case OP_EXPERT_DOWN: product_bytes = routes * row_bytes; break;
        case OP_GATE_UP: product_bytes = tokens * row_bytes; break;
        default: product_bytes = split_rows * row_bytes;
    }
    self->product_bytes = MAX(self->product_bytes, product_bytes);
    self->experts.gated_bytes = MAX(self->experts.gated_bytes, gated_bytes);
    needs->input_bytes = MAX(needs->input_bytes,
                             lines * ROUND_UP(weights->columns, COLUMN_UNIT) * INPUT_BLOCKS(weights->format));
    needs->scales = MAX(needs->places, MATMUL_MAX_SPLITS * (tokens + MATMUL_MAX_TILE_TOKENS));
    needs->blas |= operation->kind != OP_EMBED && weights->rows && !weights->tiled;
}

static void place_expert_buffers(device_model *self, size_t places, arena *memory) {
    expert_buffers *own = &self->experts;
    size_t layers = self->shape.kv.layers, routes = (size_t)self->limits.tokens * self->shape.active_experts;
    own->tallies = arena_take(memory, model_step_tally_bytes(self, self->limits.tokens));
    own->places = ARENA_ARRAY(memory, uint32_t, routes);
    own->weights = ARENA_ARRAY(memory, float, routes);
    own->targets = ARENA_ARRAY(memory, uint32_t, places);
    own->totals = ARENA_ARRAY(memory, uint64_t, layers * self->shape.experts);
    own->gated = arena_take(memory, own->gated_bytes);
    own->few_scores = ARENA_ARRAY(memory, float, (size_t)SCORE_MAX_TOKENS *MAX_EXPERTS);
    if (!own->parcel_bytes) return;
    size_t tokens = self->limits.tokens;
    own->parcels = arena_take(memory, tokens * own->parcel_bytes);
    own->received = ARENA_ARRAY(memory, uint16_t,
                                (tokens + 2 * (size_t)MAX_RANKS) * ROUND_UP(self->shape.hidden, ROW_UNIT));
}

static void place_matrix_buffers(device_model *self, arena *memory) {
    matrix_needs needs = {};
    for (uint32_t i = 0; i < self->shape.op_count; i++) add_needs(self, &self->ops[i], &needs);
    self->input = arena_take(memory, needs.input_bytes);
    for (size_t i = 0; i < 2; i++) self->token_scales[i] = ARENA_ARRAY(memory, float, needs.scales);
    self->token_sums = ARENA_ARRAY(memory, int32_t, needs.scales);
    self->product = arena_take(memory, self->product_bytes);
    if (needs.blas) self->blas.workspace = arena_take(memory, BLAS_WORKSPACE_BYTES);
    if (self->shape.experts) place_expert_buffers(self, needs.places, memory);
    if (self->shape.ranks > 1 || self->experts.parcel_bytes)
        self->summed = ARENA_ARRAY(memory, uint16_t,
                                   (size_t)self->limits.tokens *ROUND_UP(self->shape.hidden, ROW_UNIT));
}

static weight_format first_format(const program *code) {
    for (const op *each = code->ops; each < code->ops + code->op_count; each++)
        if (each->kind != OP_EMBED && each->kind != OP_ROUTE) return each->weights.format;
    return WEIGHTS_BF16;
}

static void place(device_model *self, const gpu_traits *gpu, const program *code) {
    arena memory = {.base = self->memory, .alignment = DEVICE_ALIGNMENT};
    weights_place(gpu, code, &memory, self->ops);
    self->weight_bytes = memory.used;
    place_matrix_buffers(self, &memory);

    const step_limits *limits = &self->limits;
    size_t tokens = limits->tokens, head_size = code->kv.head_size;
    self->partial_rows =
        MAX(2 * limits->tokens, MIN(ATTENTION_MAX_SPLITS * limits->tokens, 32 * SPLIT_TOKENS));
    self->step_bytes = step_upload_capacity(self, gpu);
    self->step = arena_take(&memory, self->step_bytes);
    self->stamps = ARENA_ARRAY(&memory, uint64_t, model_stamp_count(self));
    self->rope = ARENA_ARRAY(&memory, float, limits->context *head_size);
    self->residual = (device_residual){.is_float = first_format(code) != WEIGHTS_FP8,
                                       .width = ROUND_UP(code->hidden, ROW_UNIT)};
    self->residual.data = ARENA_ARRAY(&memory, float, MAX(tokens, 2) * self->residual.width);
    self->queries.rows = arena_take(&memory, tokens * code->query_heads * head_size * 2);
    self->queries.scales = ARENA_ARRAY(&memory, float, tokens * code->query_heads);
    self->partials.values =
        ARENA_ARRAY(&memory, uint16_t, head_size * code->query_heads * self->partial_rows);
    self->partials.weights = ARENA_ARRAY(&memory, float, (size_t)code->query_heads * self->partial_rows);
    if (limits->outputs) {
        self->logits = ARENA_ARRAY(&memory, float, (size_t)limits->outputs * self->logit_width);
        self->edited_logits = ARENA_ARRAY(&memory, float, (size_t)limits->outputs * self->logit_width);
        self->slots.samplers = ARENA_ARRAY(&memory, slot_sampler, limits->sequences);
        self->slots.draws = ARENA_ARRAY(&memory, slot_draws, limits->sequences);
        self->slots.history = ARENA_ARRAY(&memory, int32_t, (size_t)limits->sequences * limits->context);
        self->slots.context = limits->context;
    }
    self->total_bytes = memory.used;
}

void model_measure(device_model *self, const gpu_traits *gpu, const program *code,
                   const step_limits *limits) {
    *self = (device_model){.shape = *code, .limits = *limits, .ops = NEW_ARRAY(device_op, code->op_count)};
    self->shape.ops = NULL;
    self->shape.rope_frequencies = NULL;
    for (const op *operation = code->ops; operation < code->ops + code->op_count; operation++) {
        if (operation->kind != OP_ATTENTION ||
            model_find_window(self, operation->window) < self->window_count)
            continue;
        ASSERT(self->window_count < MAX_WINDOWS);
        self->windows[self->window_count++] = operation->window;
    }
    place(self, gpu, code);
}

static status check_shape(const device_model *self) {
    const program *shape = &self->shape;
    uint32_t widest = MAX(MAX(shape->hidden, shape->ffn), shape->query_heads * shape->kv.head_size);
    if (widest > INPUT_MAX_COLUMNS)
        return fail(STATUS_UNIMPLEMENTED,
                    "the model has a layer %u wide, and the CUDA backend takes at most %d", widest,
                    INPUT_MAX_COLUMNS);
    if (shape->experts && shape->hidden > ROUTE_MAX_COLUMNS)
        return fail(STATUS_UNIMPLEMENTED,
                    "the model's experts take %u inputs, and the CUDA backend takes at most %d",
                    shape->hidden, ROUTE_MAX_COLUMNS);
    if (model_group(self) > ATTENTION_WIDE_ROWS)
        return fail(STATUS_UNIMPLEMENTED,
                    "the model has %u query heads for each KV head, and the CUDA backend takes at most %d",
                    model_group(self), ATTENTION_WIDE_ROWS);
    return STATUS_OK;
}

static status fill_rope_table(const device_model *self, const launch_site *site, const program *code) {
    if (!code->rope_frequencies) return STATUS_OK;
    float *frequencies = self->residual.data;  // idle until the first step
    CUDA_TRY(cudaMemcpyAsync(frequencies, code->rope_frequencies, code->kv.head_size / 2 * sizeof(float),
                             cudaMemcpyHostToDevice, site->stream));
    return rope_table_launch(site, self->rope, frequencies, code->rope_magnitude, code->kv.head_size,
                             self->limits.context);
}

status model_load(device_model *self, const launch_site *site, const program *code,
                  const step_limits *limits) {
    model_measure(self, &site->gpu, code, limits);
    TRY(check_shape(self));
    CUDA_TRY(cudaMalloc((void **)&self->memory, self->total_bytes));
    CUDA_TRY(cudaMemsetAsync(self->memory, 0, self->total_bytes, site->stream));
    place(self, &site->gpu, code);
    if (self->blas.workspace) TRY(blas_open(&self->blas));
    TRY(fill_rope_table(self, site, code));
    return weights_upload(site, code, self->ops);
}

void model_unload(device_model *self) {
    blas_close(&self->blas);
    if (self->memory) cudaFree(self->memory);
    free(self->ops);
}
