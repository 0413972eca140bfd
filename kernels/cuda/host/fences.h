// Tells the engine when work on a stream has ended. A thread of its own waits for each fence in turn, so that
// nothing is added to the stream but an event.
#pragma once

#include <pthread.h>

#include "kernels/cuda/host/group.h"

enum { FENCES_IN_FLIGHT = COPIES_IN_FLIGHT };

typedef struct {
    device_options options;
    cudaEvent_t events[FENCES_IN_FLIGHT];
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t placed, passed, taken;  // fences so far
    const nccl_group *group;         // whose failure also ends a wait; set it before placing a fence
    status failure;                  // the first, after which every fence counts as passed
    char message[STATUS_MESSAGE_BYTES];
    bool running;
} fence_queue;

// `self` is zeroed, and stays where it is. fences_stop() may follow a failed start, or none.
status fences_start(fence_queue *self, const device_options *options);
void fences_stop(fence_queue *self);

status fences_place(fence_queue *self, cudaStream_t stream);
// Takes the oldest fence if the stream has passed it, or with `wait` once it has.
status fences_take(fence_queue *self, bool wait, bool *passed);
// Waits until the stream has passed every fence, and takes none.
void fences_drain(fence_queue *self);

static inline cudaEvent_t fences_newest(const fence_queue *self) {
    return self->events[(self->placed - 1) % FENCES_IN_FLIGHT];
}
