// Whether a large decode step should run as two halves. Attention leans on memory and products on arithmetic,
// so one half's attention runs on some of the SMs while the other half's products run on the rest.
#pragma once

#include "kernels/cuda/plan/gpu.h"

enum { HALVES_DIVISIONS = 3, HALVES_LEAST_TOKENS = 128 };

// The SMs for products, in one of the ways to divide the GPU.
uint32_t halves_product_sms(uint32_t sm_count, uint32_t division);

// The work of one layer.
typedef struct {
    double weights;  // counted twice if their inputs have 16 bits
    double weight_bytes;
    uint32_t tokens[2];
    double kv_bytes[2];
} halves_load;

// The quickest division, or HALVES_DIVISIONS if the step is better left whole.
uint32_t halves_choose(const gpu_traits *gpu, const halves_load *load);
