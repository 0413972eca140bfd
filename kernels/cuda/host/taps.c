#include "kernels/cuda/host/taps.h"

#include "common/base/memory.h"
#include "common/compute/formats.h"

static size_t residual_pitch(const device_model *model) {
    ASSERT(model->residual.is_float);
    return model->residual.width * sizeof(float);
}

status taps_write_residual(const device_model *model, cudaStream_t stream, const float *residual,
                           uint32_t tokens) {
    size_t row_bytes = model->shape.hidden * sizeof(float);
    CUDA_TRY(cudaMemcpy2DAsync(model->residual.data, residual_pitch(model), residual, row_bytes, row_bytes,
                               tokens, cudaMemcpyHostToDevice, stream));
    return cuda_status(cudaStreamSynchronize(stream), "writing the residual");
}

// The values arrive in the second half of their buffer, and are widened from its start.
status taps_read_input(taps *self, const device_model *model, cudaStream_t stream, const device_op *operation,
                       uint32_t tokens) {
    if (!self->inputs) self->inputs = NEW_ARRAY(float *, model->shape.op_count);
    float **values = &self->inputs[operation - model->ops];
    size_t columns = operation->weights.columns, count = tokens * columns;
    if (!*values) *values = NEW_ARRAY(float, model->limits.tokens *columns);
    uint8_t *narrow = (uint8_t *)*values + count * sizeof(uint16_t);
    CUDA_TRY(cudaMemcpyAsync(narrow, model->input, count * sizeof(uint16_t), cudaMemcpyDeviceToHost, stream));
    CUDA_TRY(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, narrow + i * sizeof bits, sizeof bits);
        (*values)[i] = bf16_to_float(bits);
    }
    return STATUS_OK;
}

status taps_read_residual(taps *self, const device_model *model, cudaStream_t stream, uint32_t tokens) {
    size_t row_bytes = model->shape.hidden * sizeof(float);
    if (!self->residual) self->residual = memory_allocate(model->limits.tokens, row_bytes);
    CUDA_TRY(cudaMemcpy2DAsync(self->residual, row_bytes, model->residual.data, residual_pitch(model),
                               row_bytes, tokens, cudaMemcpyDeviceToHost, stream));
    return cuda_status(cudaStreamSynchronize(stream), "reading the residual");
}

void taps_free(taps *self, const device_model *model) {
    for (uint32_t i = 0; self->inputs && i < model->shape.op_count; i++) free(self->inputs[i]);
    free((void *)self->inputs);
    free(self->residual);
}
