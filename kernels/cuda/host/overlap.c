// Hides a long step's all-reduces. Only attention mixes tokens, so everything else runs on two halves of the
// step in turn, and one half's sum crosses the links while the other half computes.
#include "kernels/cuda/host/lowering.h"

// With fewer, the products would be bound by reading their weights twice.
enum { LEAST_TOKENS = 1024 };

bool overlap_pays(const lowering *whole) {
    const program *code = &whole->model->shape;
    return code->ranks > 1 && !code->experts && whole->options.layer_written && !whole->options.taps &&
           whole->shape.tokens >= LEAST_TOKENS && whole->site.gpu.sm_count >= 2 * COLLECTIVE_SMS;
}

static lowering take_half(const lowering *whole, uint32_t first_token, uint32_t end_token,
                          cudaEvent_t summed) {
    const program *code = &whole->model->shape;
    size_t elements = (size_t)first_token * whole->residual.width,
           heads = (size_t)first_token * code->query_heads;
    lowering half = *whole;
    half.first_token = first_token;
    half.shape.tokens = end_token - first_token;
    half.sum_ended = summed;
    half.site.gpu.sm_count -= COLLECTIVE_SMS;
    half.summed += elements;
    half.residual.data = (uint8_t *)half.residual.data + elements * (half.residual.is_float ? 4 : 2);
    half.partials.values += heads * code->kv.head_size;
    half.partials.weights += heads;
    half.queries.rows += heads * code->kv.head_size * 2;
    if (half.queries.scales) half.queries.scales += heads;
    return half;
}

static status await_sum(lowering *half) {
    half->site.chained = false;
    return cuda_status(cudaStreamWaitEvent(half->site.stream, half->sum_ended, 0), "waiting for a sum");
}

static bool is_for_halves(const device_op *operation) {
    return operation->kind != OP_ATTENTION && operation->kind != OP_LOGITS;
}

// Lowers operations up to and including the next all-reduce, and moves past them.
static status lower_stretch(lowering *half, const device_op **next) {
    const device_op *end = half->model->ops + half->model->shape.op_count;
    TRY(await_sum(half));
    do {
        TRY(lower_operation(half, (*next)++));
    } while (*next < end && is_for_halves(*next) && (*next)[-1].kind != OP_ALL_REDUCE);
    return STATUS_OK;
}

status lower_overlapped(lowering *whole, const device_op **next) {
    const device_model *model = whole->model;
    uint32_t tokens = whole->shape.tokens, middle = ROUND_UP(tokens / 2, MATMUL_MAX_TILE_TOKENS);
    lowering halves[2] = {take_half(whole, 0, middle, model->group.sums_ended[0]),
                          take_half(whole, middle, tokens, model->group.sums_ended[1])};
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
    return await_sum(&halves[1]);
}
