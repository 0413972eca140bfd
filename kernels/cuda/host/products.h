// The parts of lowering a product, which experts share with dense matrices.
#pragma once

#include "kernels/cuda/host/lowering.h"

// Empty for a matrix that cuBLASLt multiplies.
planned_matrix plan_matrix(lowering *self, const device_op *operation);
matmul_arguments describe_matmul(lowering *self, const device_op *operation, planned_matrix planned,
                                 device_routes routes);
// `like` describes the input, and `operation` is what its time counts towards.
status make_input(lowering *self, const device_op *operation, const device_op *like,
                  const matmul_arguments *product);
status launch_matmul(lowering *self, const device_op *operation, const matmul_arguments *arguments);
// Gives the step's taps the normalised residual that an operation takes.
status tap_norm(lowering *self, const device_op *operation);
