// Turns a step into the one block of memory that the kernels read.
#pragma once

#include "kernels/cuda/host/model.h"
#include "kernels/cuda/ops/relay.h"

// Pinned host memory for one step in flight.
typedef struct {
    uint8_t *upload;  // model->step_bytes
    int32_t *drawn, *fed;
    row_logprobs *logprobs;
} step_buffers;

typedef struct {
    uint32_t tokens, outputs, pages;
    attention_regime regime;
} step_shape;

size_t step_upload_capacity(const device_model *model, const gpu_traits *gpu);
step_shape step_measure(const device_model *model, const step *batch);
// Fills buffers->upload with what model->step should hold, and returns its length. Sets the fields of
// `amendments` that describe the step.
size_t step_write(const device_model *model, const gpu_traits *gpu, const step *batch,
                  const step_shape *shape, const step_buffers *buffers, relay_arguments *amendments);
