// A loaded program and its queue of steps.
#pragma once

#include "kernels/cuda/host/device.h"

void executor_measure(device *owner, const program *code, const step_limits *limits, uint64_t *total_bytes,
                      uint64_t *weight_bytes);
status executor_load(device *owner, const program *code, const step_limits *limits, executor **out);
void executor_unload(executor *self);
status executor_join(executor *self, const group_id *id, double timeout_s);
status executor_start(executor *self);
status executor_pair(executor *self, executor *target);

void executor_set_slot(executor *self, uint32_t slot, const sampler *settings, const int32_t *history,
                       uint32_t history_length);
void executor_copy_page(executor *self, uint32_t source, uint32_t target);
status executor_launch(executor *self, const step *batch);
status executor_poll(executor *self, bool wait, bool *ended, step_result *result);
void executor_count_routes(executor *self, uint64_t *counts);

// Happens once every step launched so far has written `layer`; NULL if they all have.
cudaEvent_t executor_layer_written(const executor *self, uint32_t layer);
