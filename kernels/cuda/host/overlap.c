// Hides a long step's collectives. Only attention mixes tokens, so everything else runs on two halves of the
// step in turn, and one half's values cross the links while the other half computes.
#include "kernels/cuda/host/lowering.h"

// With fewer, the products would be bound by reading their weights twice.
enum { LEAST_TOKENS = 1024, LEAST_EXPERT_TOKENS = 256 };

bool overlap_pays(const lowering *whole) {
    const program *code = &whole->model->shape;
    uint32_t tokens = whole->shape.tokens;
    return code->ranks > 1 && whole->options.layer_written && !whole->options.taps &&
           tokens >= LEAST_TOKENS && tokens * code->active_experts >= LEAST_EXPERT_TOKENS * code->experts &&
           whole->site.gpu.sm_count >= 2 * COLLECTIVE_SMS;
}

static lowering take_half(const lowering *whole, uint32_t index) {
    const device_model *model = whole->model;
    uint32_t tokens = whole->shape.tokens, middle = ROUND_UP(tokens / 2, MATMUL_MAX_TILE_TOKENS);
    lowering half = index == 0 ? lowering_part(whole, 0, middle) : lowering_part(whole, middle, tokens);
    half.collective_ended = model->group.ended[index];
    half.site.gpu.sm_count -= COLLECTIVE_SMS;
    if (index == 1 && half.tallies) half.tallies += model->shape.kv.layers * model_tally_bytes(model, middle);
    if (index == 1 && half.received) half.received += (size_t)(middle + MAX_RANKS) * half.residual.width;
    return half;
}

static status await_collective(lowering *half) {
    half->site.chained = half->collective_pending = false;
    return cuda_status(cudaStreamWaitEvent(half->site.stream, half->collective_ended, 0),
                       "waiting for a collective");
}

static bool is_for_halves(const device_op *operation) {
    return operation->kind != OP_ATTENTION && operation->kind != OP_LOGITS;
}

// Lowers operations up to and including the next collective, and moves past them.
static status lower_stretch(lowering *half, const device_op **next) {
    const device_op *end = half->model->ops + half->model->shape.op_count;
    TRY(await_collective(half));
    do {
        TRY(lower_operation(half, (*next)++));
    } while (*next < end && is_for_halves(*next) && !half->collective_pending);
    return STATUS_OK;
}

status lower_overlapped(lowering *whole, const device_op **next) {
    const device_model *model = whole->model;
    lowering halves[2] = {take_half(whole, 0), take_half(whole, 1)};
    while (*next < model->ops + model->shape.op_count && (*next)->kind != OP_LOGITS) {
        const device_op *again = *next;
        if (is_for_halves(*next)) {
            TRY(lower_stretch(&halves[0], &again));
            TRY(lower_stretch(&halves[1], next));
        } else {
            whole->site.chained = false;
            TRY(lower_operation(whole, (*next)++));
            halves[0].window = halves[1].window = whole->window;
        }
    }
    whole->embedding = halves[0].embedding;
    whole->product = halves[0].product;
    whole->site.chained = false;
    return await_collective(&halves[1]);
}
