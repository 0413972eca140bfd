// Plans what kernels fetch into L2 for those after them, while memory would be idle.
#pragma once

#include "kernels/cuda/host/lowering.h"
#include "kernels/cuda/ops/route.h"

// For any dense product.
void prefetch_feed_forward(lowering *self, const device_op *operation, matmul_arguments *arguments);
// For the route kernel and the product after it.
void prefetch_experts(lowering *self, const device_op *gate_up, route_arguments *routing,
                      matmul_arguments *product);
