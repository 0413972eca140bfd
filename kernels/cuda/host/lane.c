#include "kernels/cuda/host/lane.h"

static const uint32_t GRAPH_TOKENS[LANE_GRAPHS] = {1,   2,   4,   8,   16,  32,  64,  96,  128,  160,
                                                   192, 224, 256, 320, 384, 512, 640, 768, 1024, 1536};

status lane_upload(const lane *self, const device_model *model, const step *batch, const step_shape *shape,
                   const step_buffers *buffers, relay_arguments *amendments) {
    const launch_site *site = &self->place.site;
    size_t bytes = step_write(model, &site->gpu, batch, shape, buffers, amendments);
    return cuda_status(
        cudaMemcpyAsync(model->step, buffers->upload, bytes, cudaMemcpyHostToDevice, site->stream),
        "uploading a step");
}

// Graphs are for steps with about one token for each sequence.
static step_shape graph_shape(const device_model *model, uint32_t tokens) {
    tokens = MIN(tokens, model->limits.tokens);
    return (step_shape){.tokens = tokens,
                        .outputs = MIN(tokens, model->limits.outputs),
                        .regime = attention_choose_regime(&(step){}, model_group(model))};
}

static status capture(const launch_site *site, const device_model *model, const device_pool *pool,
                      uint32_t tokens, cudaGraphExec_t *out) {
    step_shape shape = graph_shape(model, tokens);
    cudaGraph_t graph;
    CUDA_TRY(cudaStreamBeginCapture(site->stream, cudaStreamCaptureModeThreadLocal));
    status result = forward_launch(model, site, pool, &shape, &(forward_options){});
    cudaError_t ended = cudaStreamEndCapture(site->stream, &graph);
    if (ended != cudaSuccess) return result != STATUS_OK ? result : cuda_status(ended, "capturing a step");
    if (result == STATUS_OK)
        result = cuda_status(cudaGraphInstantiate(out, graph, 0), "building a step's graph");
    cudaGraphDestroy(graph);
    TRY(result);
    return cuda_status(cudaGraphUpload(*out, site->stream), "uploading a step's graph");
}

// cuBLASLt loads each of its kernels when it first picks it,
// so show it a layer at many sizes, on an empty step.
static status warm_blas(const lane *self, const device_model *model, const device_pool *pool,
                        const step_buffers *buffers) {
    step_shape empty = graph_shape(model, 0);
    TRY(lane_upload(self, model, &(step){}, &empty, buffers, &(relay_arguments){}));
    for (uint32_t tokens = 1; tokens < 2 * model->limits.tokens; tokens += DIVIDE_UP(tokens, 4)) {
        step_shape shape = graph_shape(model, tokens);
        TRY(forward_launch(model, &self->place.site, pool, &shape, &(forward_options){.rehearsal = true}));
    }
    return STATUS_OK;
}

status lane_start(lane *self, const device_model *model, const device_pool *pool,
                  const step_buffers *buffers) {
    if (model->blas.handle) TRY(warm_blas(self, model, pool, buffers));
    for (size_t i = 0; i < LANE_GRAPHS && model->limits.outputs; i++) {
        TRY(capture(&self->place.site, model, pool, GRAPH_TOKENS[i], &self->graphs[i]));
        if (GRAPH_TOKENS[i] >= model->limits.tokens) break;
    }
    return cuda_status(cudaStreamSynchronize(self->place.site.stream), "warming up");
}

void lane_close(lane *self) {
    for (size_t i = 0; i < LANE_GRAPHS && self->graphs[i]; i++) cudaGraphExecDestroy(self->graphs[i]);
    partition_close(&self->place);
}

cudaGraphExec_t lane_find_graph(const lane *self, const device_model *model, const step_shape *shape) {
    if (shape->regime != graph_shape(model, 0).regime || shape->outputs == 0) return NULL;
    for (size_t i = 0; i < LANE_GRAPHS; i++)
        if (shape->tokens <= GRAPH_TOKENS[i]) return self->graphs[i];
    return NULL;
}
