// The two sets of SMs on which the halves of a large decode step run: see plan/halves.h.
#pragma once

#include "kernels/cuda/host/partition.h"
#include "kernels/cuda/host/step_upload.h"
#include "kernels/cuda/plan/halves.h"

typedef struct {
    partition attention, products;
    cudaEvent_t handed_over, attended[2];
} sides;

// Zero to start. It stays closed for a model whose steps are never halved, or a GPU that cannot be divided.
typedef struct {
    bool open;
    halves_load layer;  // without tokens
    sides divisions[HALVES_DIVISIONS];
} side_set;

void side_set_open(side_set *self, uint32_t gpu_index, const gpu_traits *gpu, const device_model *model);
void side_set_close(side_set *self);

// If the step does better in halves, says so in `shape`, and gives their sides. Else gives NULL.
const sides *side_set_divide(const side_set *self, const gpu_traits *gpu, const device_model *model,
                             const step *batch, step_shape *shape);
