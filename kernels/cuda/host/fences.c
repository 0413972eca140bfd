#include "kernels/cuda/host/fences.h"

#include <stdio.h>

#include "common/base/clock.h"

static status await_event(const fence_queue *self, cudaEvent_t event) {
    enum { CHECK_EVERY_US = 10000 };
    if (!self->group) return cuda_status(cudaEventSynchronize(event), "the GPU failed");
    int64_t start_us = clock_now_us(), checked_us = start_us;
    cudaError_t error;
    while ((error = cudaEventQuery(event)) == cudaErrorNotReady) {
        sched_yield();
        if (clock_now_us() - checked_us < CHECK_EVERY_US) continue;
        checked_us = clock_now_us();
        TRY(nccl_group_check(self->group, (double)(checked_us - start_us) * 1e-6));
    }
    return cuda_status(error, "the GPU failed");
}

static void *watch(void *context) {
    fence_queue *self = context;
    cudaSetDevice((int)self->options.index);
    pthread_mutex_lock(&self->lock);
    while (self->running || self->passed < self->placed) {
        if (self->passed == self->placed) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        status result = self->failure == STATUS_OK
                            ? await_event(self, self->events[self->passed % FENCES_IN_FLIGHT])
                            : STATUS_OK;
        pthread_mutex_lock(&self->lock);
        if (result != STATUS_OK) {
            self->failure = result;
            snprintf(self->message, sizeof self->message, "%s", status_message());
        }
        self->passed++;
        pthread_mutex_unlock(&self->lock);
        pthread_cond_broadcast(&self->changed);
        if (self->options.wake) self->options.wake(self->options.wake_context);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

status fences_start(fence_queue *self, const device_options *options) {
    self->options = *options;
    for (size_t i = 0; i < FENCES_IN_FLIGHT; i++)
        CUDA_TRY(cudaEventCreateWithFlags(&self->events[i], cudaEventDisableTiming));
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    self->running = true;
    if (pthread_create(&self->thread, NULL, watch, self) == 0) return STATUS_OK;
    self->running = false;
    return fail(STATUS_RESOURCE_EXHAUSTED, "cannot start a thread: raise the limit on processes");
}

void fences_stop(fence_queue *self) {
    if (self->running) {
        pthread_mutex_lock(&self->lock);
        self->running = false;
        pthread_mutex_unlock(&self->lock);
        pthread_cond_broadcast(&self->changed);
        pthread_join(self->thread, NULL);
    }
    for (size_t i = 0; i < FENCES_IN_FLIGHT && self->events[i]; i++) cudaEventDestroy(self->events[i]);
}

status fences_place(fence_queue *self, cudaStream_t stream) {
    ASSERT(self->placed - self->taken < FENCES_IN_FLIGHT);
    CUDA_TRY(cudaEventRecord(self->events[self->placed % FENCES_IN_FLIGHT], stream));
    pthread_mutex_lock(&self->lock);
    self->placed++;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(&self->changed);
    return STATUS_OK;
}

status fences_take(fence_queue *self, bool wait, bool *passed) {
    pthread_mutex_lock(&self->lock);
    while (wait && self->taken == self->passed && self->taken < self->placed)
        pthread_cond_wait(&self->changed, &self->lock);
    *passed = self->taken < self->passed;
    self->taken += *passed;
    status failure = self->failure;
    pthread_mutex_unlock(&self->lock);
    return failure == STATUS_OK ? STATUS_OK : fail(failure, "%s", self->message);
}

void fences_drain(fence_queue *self) {
    pthread_mutex_lock(&self->lock);
    while (self->passed < self->placed) pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
}
