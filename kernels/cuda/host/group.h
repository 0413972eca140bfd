// An executor's collectives with its namesakes on other ranks, by NCCL. The library is loaded when the first
// group is made, so a host that runs one rank needs none.
#pragma once

#include "common/compute/backend.h"
#include "kernels/cuda/launch.h"

typedef struct {
    struct nccl_communicator *communicator;  // NULL until joined
    double timeout_s;
    uint32_t ranks;
    cudaStream_t side;  // for collectives that run beside other work
    cudaEvent_t values_ready, ended[2];
} nccl_group;

status nccl_group_make_id(group_id *out);
// Waits for the other ranks, and connects to them, with `exchanges` each to each.
status nccl_group_join(nccl_group *self, const group_id *id, const program *code, bool exchanges,
                       double timeout_s);
// If `stuck`, ends the collectives that still run. Graphs that use the group must be destroyed first.
void nccl_group_leave(nccl_group *self, bool stuck);

// Fails if a rank has been lost, or if a step has now run for too long. Any thread may call it.
status nccl_group_check(const nccl_group *self, double waited_s);

// In place, on BF16.
status nccl_group_sum(const nccl_group *self, cudaStream_t stream, void *values, size_t count);
status nccl_group_gather(const nccl_group *self, cudaStream_t stream, const void *own, void *all,
                         size_t own_bytes);

typedef struct {
    void *data;
    size_t bytes;
} nccl_block;

// An all-to-all. Both arrays are [rank], and blocks may be empty.
status nccl_group_exchange(const nccl_group *self, cudaStream_t stream, const nccl_block *sent,
                           const nccl_block *taken);

// Replaces a stream with the side one, which first waits for what that has queued so far.
status nccl_group_step_aside(const nccl_group *self, cudaStream_t *stream);
