// An executor's collectives with its namesakes on other ranks, by NCCL. The library is loaded when the first
// group is made, so a host that runs one rank needs none.
#pragma once

#include "common/compute/backend.h"
#include "kernels/cuda/launch.h"

typedef struct {
    struct nccl_communicator *communicator;  // NULL until joined
    double timeout_s;
    cudaStream_t side;  // for sums that run beside other work
    cudaEvent_t values_ready, sums_ended[2];
} nccl_group;

status nccl_group_make_id(group_id *out);
// Waits for the other ranks, and connects to them.
status nccl_group_join(nccl_group *self, const group_id *id, const program *code, double timeout_s);
// If `stuck`, ends the collectives that still run. Graphs that use the group must be destroyed first.
void nccl_group_leave(nccl_group *self, bool stuck);

// Fails if a rank has been lost, or if a step has now run for too long. Any thread may call it.
status nccl_group_check(const nccl_group *self, double waited_s);

// In place, on BF16.
status nccl_group_sum(const nccl_group *self, cudaStream_t stream, void *values, size_t count);
// The same after what `stream` has queued so far, without holding it up. Then records one of `sums_ended`.
status nccl_group_sum_aside(const nccl_group *self, cudaStream_t stream, void *values, size_t count,
                            cudaEvent_t ended);
status nccl_group_gather(const nccl_group *self, cudaStream_t stream, const void *own, void *all,
                         size_t own_bytes);
