#include <string.h>

#include "kernels/cuda/host/collectives.h"
#include "kernels/cuda/ops/attention.h"
#include "kernels/cuda/ops/heads.h"
#include "kernels/cuda/ops/sample.h"

// Counts as the preparation of the attention that follows, if any does.
static status finish_heads(lowering *self, const device_op *operation) {
    const device_model *model = self->model;
    heads_arguments arguments = {.step = model->step,
                                 .first_token = self->first_token,
                                 .tokens = self->shape.tokens,
                                 .product = self->product,
                                 .query_heads = operation->kind == OP_QKV ? model->shape.query_heads : 0,
                                 .bias = operation->bias,
                                 .query_gain = operation->query_gain,
                                 .key_gain = operation->key_gain,
                                 .key_equalizer = operation->key_equalizer,
                                 .norm_epsilon = model->shape.norm_epsilon,
                                 .rope = model->rope,
                                 .queries = self->queries,
                                 .pool = *self->pool,
                                 .layer = operation->layer};
    launch_site site = next_site(self, operation + 1, PREPARE);
    self->product = (matrix_product){};
    TRY(heads_launch(&site, &arguments));
    if (!self->options.layer_written) return STATUS_OK;
    return cuda_status(cudaEventRecord(self->options.layer_written[operation->layer], site.stream),
                       "marking a layer");
}

static status attend(lowering *self, const device_op *operation) {
    const device_model *model = self->model;
    attention_arguments arguments = {
        .step = model->step,
        .plan = model_find_window(model, operation->window),
        .setup = model_attention_setup(model, &self->site.gpu, operation->window, self->shape.regime),
        .pool = *self->pool,
        .layer = operation->layer,
        .block_ps = self->shape.regime == ATTENTION_WIDE
                        ? 0
                        : self->pool->block_bytes * 1000 / self->site.gpu.bytes_per_ns,
        .queries = self->queries,
        .partials = self->partials};
    launch_site site = next_site(self, operation, MAIN);
    self->window = operation->window;
    return attention_launch(&site, &arguments);
}

static status sample(lowering *self, const device_op *operation) {
    const device_model *model = self->model;
    sample_arguments arguments = {.step = model->step,
                                  .logits = self->product,
                                  .edited = model->edited_logits,
                                  .vocabulary = model->shape.vocabulary,
                                  .slots = model->slots};
    launch_site site = next_site(self, operation, MAIN);
    return sample_launch(&site, &arguments, self->shape.outputs);
}

lowering lowering_part(const lowering *whole, uint32_t first_token, uint32_t end_token) {
    const device_model *model = whole->model;
    size_t heads = (size_t)first_token * model->shape.query_heads, head_size = model->shape.kv.head_size;
    lowering part = *whole;
    part.first_token += first_token;
    part.shape.tokens = end_token - first_token;
    memset(part.plans, 0, sizeof part.plans);
    part.residual.data = (uint8_t *)part.residual.data + first_token * residual_row_bytes(&part.residual);
    part.summed += (size_t)first_token * part.residual.width;
    if (part.parcels) part.parcels += first_token * model->experts.parcel_bytes;
    part.partials.values += heads * head_size;
    part.partials.weights += heads;
    part.queries.rows += heads * head_size * 2;
    if (part.queries.scales) part.queries.scales += heads;
    return part;
}

status lower_operation(lowering *self, const device_op *operation) {
    bool outputs = self->shape.outputs > 0;
    switch (operation->kind) {
        case OP_EMBED: self->embedding = (const uint16_t *)operation->weights.data; return STATUS_OK;
        case OP_QKV:
        case OP_KV: TRY(lower_product(self, operation)); return finish_heads(self, operation);
        case OP_ATTENTION: return attend(self, operation);
        case OP_ROUTE: return lower_router(self, operation);
        case OP_EXPERT_GATE_UP: return lower_experts(self, operation);
        case OP_EXPERT_DOWN: return STATUS_OK;
        case OP_ALL_REDUCE: return lower_all_reduce(self, operation);
        case OP_LOGITS:
            // The head's norm sees output rows alone.
            if (self->embedding) TRY(lower_residual(self, operation - 1));
            return outputs ? lower_product(self, operation) : STATUS_OK;
        case OP_ALL_GATHER: return outputs ? lower_all_gather(self, operation) : STATUS_OK;
        case OP_SAMPLE: return outputs ? sample(self, operation) : STATUS_OK;
        default: return lower_product(self, operation);
    }
}

static status tap_residual(lowering *self) {
    const device_model *model = self->model;
    const device_op *last = &model->ops[model->shape.op_count - 1];
    if (last->kind != OP_ROUTE && last->kind != OP_GATE_UP) TRY(lower_residual(self, last));
    return taps_read_residual(self->options.taps, model, self->site.stream, self->shape.tokens);
}

status forward_launch(const device_model *model, const launch_site *site, const device_pool *pool,
                      const step_shape *shape, const forward_options *options) {
    lowering self = {.model = model,
                     .pool = pool,
                     .shape = *shape,
                     .site = *site,
                     .options = *options,
                     .residual = model->residual,
                     .partials = model->partials,
                     .summed = model->summed,
                     .received = model->experts.received,
                     .parcels = model->experts.parcels,
                     .tallies = model->experts.tallies};
    attention_setup setup = model_attention_setup(model, &site->gpu, 0, shape->regime);
    self.queries = (attention_queries){model->queries.rows,
                                       setup.kernel == ATTENTION_GENERAL ? NULL : model->queries.scales,
                                       setup.kernel == ATTENTION_WIDE_INT8};
    if (model->shape.experts)
        CUDA_TRY(
            cudaMemsetAsync(self.tallies, 0, model_step_tally_bytes(model, shape->tokens), site->stream));
    const device_op *each = model->ops;
    if (overlap_pays(&self)) TRY(lower_overlapped(&self, &each));
    for (; each < model->ops + model->shape.op_count; each++) {
        if (options->rehearsal && (each->layer > 0 || each->kind == OP_LOGITS)) break;
        if (!options->rehearsal || each->kind != OP_ALL_REDUCE) TRY(lower_operation(&self, each));
    }
    return options->taps ? tap_residual(&self) : STATUS_OK;
}
