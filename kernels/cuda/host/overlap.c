// Runs a step as two halves, so that one half's products hide what the other is waiting for: its attention in
// a large decode step, or its sum over the ranks in a long prompt.
#include "kernels/cuda/host/lowering.h"

// With fewer, a prompt's products would be bound by reading their weights twice.
enum { LEAST_PROMPT_TOKENS = 1024 };

static lowering take_half(const lowering *whole, uint32_t first_token, uint32_t end_token,
                          uint32_t first_partial) {
    const program *code = &whole->model->shape;
    size_t elements = (size_t)first_token * whole->residual.width,
           heads = (size_t)first_token * code->query_heads,
           partials = (size_t)first_partial * code->query_heads;
    lowering half = *whole;
    half.shape.tokens = end_token - first_token;
    if (half.summed) half.summed += elements;
    half.residual.data = (uint8_t *)half.residual.data + elements * (half.residual.is_float ? 4 : 2);
    half.partials.values += partials * code->kv.head_size;
    half.partials.weights += partials;
    half.queries.rows += heads * code->kv.head_size * 2;
    if (half.queries.scales) half.queries.scales += heads;
    return half;
}

static status await_event(lowering *self, cudaEvent_t event) {
    self->site.chained = false;
    return cuda_status(cudaStreamWaitEvent(self->site.stream, event, 0), "waiting for another stream");
}

static bool is_in_layers(const lowering *self, const device_op *operation) {
    return operation < self->model->ops + self->model->shape.op_count && operation->kind != OP_LOGITS;
}

// Lowers operations up to attention, or up to and including an all-reduce, and moves past them.
static status lower_stretch(lowering *half, const device_op **next) {
    do {
        TRY(lower_operation(half, (*next)++));
    } while (is_in_layers(half, *next) && (*next)->kind != OP_ATTENTION && (*next)[-1].kind != OP_ALL_REDUCE);
    return STATUS_OK;
}

// ---- Attention beside products ----

// Goes on from where the stream of `from` has got to, at another site.
static status move_to(lowering *self, const launch_site *from, const launch_site *site) {
    cudaEvent_t event = self->options.sides->handed_over;
    CUDA_TRY(cudaEventRecord(event, from->stream));
    self->site = *site;
    return await_event(self, event);
}

// One half's way from its last attention through its next, if there is one.
static status take_turn(lowering *half, cudaEvent_t attended, const device_op **next) {
    const sides *on = half->options.sides;
    half->site = on->products.site;
    TRY(await_event(half, attended));
    TRY(lower_stretch(half, next));
    if (!is_in_layers(half, *next)) return lower_residual(half, *next - 1);
    TRY(move_to(half, &on->products.site, &on->attention.site));
    TRY(lower_operation(half, (*next)++));
    return cuda_status(cudaEventRecord(attended, half->site.stream), "marking attention");
}

status lower_side_by_side(lowering *whole, const device_op **next) {
    const sides *on = whole->options.sides;
    uint32_t middle = whole->shape.halves.first_tokens;
    lowering halves[2] = {take_half(whole, 0, middle, 0),
                          take_half(whole, middle, whole->shape.tokens, whole->model->partial_rows / 2)};
    halves[0].step += 1;
    halves[1].step += 2;
    TRY(move_to(&halves[0], &whole->site, &on->products.site));
    while (is_in_layers(whole, *next)) {
        const device_op *again = *next;
        TRY(take_turn(&halves[0], on->attended[0], &again));
        TRY(take_turn(&halves[1], on->attended[1], next));
    }
    return move_to(whole, &on->products.site, &whole->site);
}

// ---- Sums beside products ----

bool sums_can_hide(const lowering *whole) {
    const program *code = &whole->model->shape;
    return code->ranks > 1 && !code->experts && whole->options.layer_written && !whole->options.taps &&
           whole->shape.tokens >= LEAST_PROMPT_TOKENS;
}

static status take_turn_after_sum(lowering *half, const device_op **next) {
    TRY(await_event(half, half->sum_ended));
    return lower_stretch(half, next);
}

// Attention takes the whole step, since a prompt may lie in both halves.
status lower_hiding_sums(lowering *whole, const device_op **next) {
    uint32_t tokens = whole->shape.tokens, middle = ROUND_UP(tokens / 2, MATMUL_MAX_TILE_TOKENS);
    lowering halves[2] = {take_half(whole, 0, middle, 0), take_half(whole, middle, tokens, middle)};
    halves[1].first_token = middle;
    for (size_t i = 0; i < 2; i++) {
        halves[i].sum_ended = whole->model->group.sums_ended[i];
        halves[i].site.gpu.sm_count -= COLLECTIVE_SMS;
    }
    while (is_in_layers(whole, *next)) {
        const device_op *again = *next;
        if (again->kind == OP_ATTENTION) {
            whole->site.chained = false;
            TRY(lower_operation(whole, (*next)++));
            halves[0].window = halves[1].window = whole->window;
        } else {
            TRY(take_turn_after_sum(&halves[0], &again));
            TRY(take_turn_after_sum(&halves[1], next));
        }
    }
    whole->embedding = halves[0].embedding;
    whole->product = halves[0].product;
    return await_event(whole, halves[1].sum_ended);
}
