// A set of SMs on which a model's steps run. Small steps replay CUDA graphs, one for each of a few sizes,
// whose kernels read the true sizes from the step; others are launched kernel by kernel.
#pragma once

#include "kernels/cuda/host/forward.h"
#include "kernels/cuda/host/partition.h"

enum { LANE_GRAPHS = 20 };

typedef struct {
    partition place;
    cudaGraphExec_t graphs[LANE_GRAPHS];
} lane;

// Does all one-time work on an open partition, using `buffers` for an empty step, and waits.
status lane_start(lane *self, const device_model *model, const device_pool *pool,
                  const step_buffers *buffers);
void lane_close(lane *self);

// `amendments` is as for step_write().
status lane_upload(const lane *self, const device_model *model, const step *batch, const step_shape *shape,
                   const step_buffers *buffers, relay_arguments *amendments);
// The graph that runs a step of this shape, or NULL.
cudaGraphExec_t lane_find_graph(const lane *self, const device_model *model, const step_shape *shape);
