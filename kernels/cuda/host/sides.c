#include "kernels/cuda/host/sides.h"

#include <stdlib.h>  // TUNE
#include "common/base/log.h"

static status open_sides(sides *self, uint32_t gpu_index, const gpu_traits *gpu, uint32_t product_sms) {
    TRY(partition_open(&self->products, gpu_index, gpu, product_sms, false));
    TRY(partition_open(&self->attention, gpu_index, gpu, product_sms, true));
    CUDA_TRY(cudaEventCreateWithFlags(&self->handed_over, cudaEventDisableTiming));
    for (size_t i = 0; i < COUNT_OF(self->attended); i++)
        CUDA_TRY(cudaEventCreateWithFlags(&self->attended[i], cudaEventDisableTiming));
    return STATUS_OK;
}

// Experts would be read twice, and the model of times knows only Hopper's own kernels over 8-bit KV.
static bool can_halve(const gpu_traits *gpu, const device_model *model) {
    const program *code = &model->shape;
    return gpu->hopper && halves_product_sms(gpu->sm_count, HALVES_DIVISIONS - 1) > 0 &&
           model->limits.outputs >= HALVES_LEAST_TOKENS && code->ranks <= 1 && !code->experts &&
           code->kv.format == KV_INT8 && model->window_count == 1 && !model->windows[0];
}

void side_set_open(side_set *self, uint32_t gpu_index, const gpu_traits *gpu, const device_model *model) {
    if (!can_halve(gpu, model)) return;
    for (const device_op *each = model->ops; each < model->ops + model->shape.op_count; each++) {
        const device_matrix *weights = &each->weights;
        if (each->kind == OP_EMBED || each->kind == OP_LOGITS || weights->rows == 0) continue;
        if (!weights->tiled) return;
        double tiles =
            (double)weights->rows / TILE_ROWS * column_tile_count(weights->columns) / model->shape.kv.layers;
        self->layer.weights += tiles * BYTE_TILE_BYTES * INPUT_BLOCKS(weights->format);
        self->layer.weight_bytes += tiles * tile_bytes(weights);
    }
    for (uint32_t i = 0; i < HALVES_DIVISIONS; i++) {
        if (open_sides(&self->divisions[i], gpu_index, gpu, halves_product_sms(gpu->sm_count, i)) ==
            STATUS_OK)
            continue;
        log_warning("this GPU cannot be divided, so large batches will decode more slowly");
        return;
    }
    self->open = true;
}

void side_set_close(side_set *self) {
    for (sides *each = self->divisions; each < self->divisions + HALVES_DIVISIONS; each++) {
        cudaEvent_t events[] = {each->handed_over, each->attended[0], each->attended[1]};
        for (size_t i = 0; i < COUNT_OF(events); i++)
            if (events[i]) cudaEventDestroy(events[i]);
        partition_close(&each->attention);
        partition_close(&each->products);
    }
}

const sides *side_set_divide(const side_set *self, const gpu_traits *gpu, const device_model *model,
                             const step *batch, step_shape *shape) {
    if (!self->open || shape->tokens < HALVES_LEAST_TOKENS || shape->regime != ATTENTION_NARROW) return NULL;
    const kv_shape *kv = &model->shape.kv;
    halves_load load = self->layer;
    uint32_t first_sequences = 0;
    for (const step_sequence *each = batch->sequences; each < batch->sequences + batch->sequence_count;
         each++) {
        if (each->unverified > 0) return NULL;  // a relay amends only the plan of the whole step
        bool second = 2 * load.tokens[0] >= shape->tokens;
        first_sequences += !second;
        load.tokens[second] += each->token_count;
        load.kv_bytes[second] += (double)(each->start + each->token_count) / PAGE_TOKENS * kv->kv_heads *
                                 kv_block_bytes(kv->head_size, kv->format);
    }
    uint32_t division = load.tokens[1] ? halves_choose(gpu, &load) : HALVES_DIVISIONS;
    if (division == HALVES_DIVISIONS) return NULL;
    const sides *chosen = &self->divisions[division];
    if (getenv("SAY")) log_warning("halved %u", shape->tokens);  // TUNE
    shape->halves = (step_halves){first_sequences, load.tokens[0], chosen->attention.site.gpu.sm_count};
    return chosen;
}
