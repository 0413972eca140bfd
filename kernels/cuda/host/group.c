#include "kernels/cuda/host/group.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"

// The part of NCCL 2's binary interface that is used here. Its unique id has the layout of a group_id.
typedef struct nccl_communicator communicator;
enum { NCCL_SUCCESS = 0, NCCL_SUM = 0, NCCL_UINT8 = 1, NCCL_BFLOAT16 = 9 };

static struct {
    int (*ncclGetUniqueId)(group_id *out);
    int (*ncclCommInitRank)(communicator **out, int ranks, group_id id, int rank);
    int (*ncclCommAbort)(communicator *self);
    int (*ncclCommDestroy)(communicator *self);
    int (*ncclCommGetAsyncError)(communicator *self, int *error);
    int (*ncclAllReduce)(const void *in, void *out, size_t count, int type, int operation, communicator *self,
                         cudaStream_t stream);
    int (*ncclAllGather)(const void *in, void *out, size_t count, int type, communicator *self,
                         cudaStream_t stream);
    int (*ncclSend)(const void *in, size_t count, int type, int peer, communicator *self,
                    cudaStream_t stream);
    int (*ncclRecv)(void *out, size_t count, int type, int peer, communicator *self, cudaStream_t stream);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);
    const char *(*ncclGetErrorString)(int error);
} nccl;

#define FIND(library, name) (nccl.name = (typeof(nccl.name))dlsym(library, #name))

static status load_nccl(void) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    if (library && FIND(library, ncclGetUniqueId) && FIND(library, ncclCommInitRank) &&
        FIND(library, ncclCommAbort) && FIND(library, ncclCommDestroy) &&
        FIND(library, ncclCommGetAsyncError) && FIND(library, ncclAllReduce) &&
        FIND(library, ncclAllGather) && FIND(library, ncclSend) && FIND(library, ncclRecv) &&
        FIND(library, ncclGroupStart) && FIND(library, ncclGroupEnd) && FIND(library, ncclGetErrorString))
        return STATUS_OK;
    return fail(STATUS_FAILED_PRECONDITION,
                "several ranks need NCCL (%s): install it, or add its folder to LD_LIBRARY_PATH", dlerror());
}

static status nccl_status(int result, const char *doing) {
    if (result == NCCL_SUCCESS) return STATUS_OK;
    return fail(STATUS_UNAVAILABLE, "NCCL failed while %s: %s", doing, nccl.ncclGetErrorString(result));
}

status nccl_group_make_id(group_id *out) {
    TRY(load_nccl());
    return nccl_status(nccl.ncclGetUniqueId(out), "opening its port");
}

status nccl_group_sum(const nccl_group *self, cudaStream_t stream, void *values, size_t count) {
    return nccl_status(
        nccl.ncclAllReduce(values, values, count, NCCL_BFLOAT16, NCCL_SUM, self->communicator, stream),
        "adding up the ranks' products");
}

status nccl_group_exchange(const nccl_group *self, cudaStream_t stream, const nccl_block *sent,
                           const nccl_block *taken) {
    int result = nccl.ncclGroupStart();
    for (int rank = 0; rank < (int)self->ranks && result == NCCL_SUCCESS; rank++) {
        if (sent[rank].bytes)
            result = nccl.ncclSend(sent[rank].data, sent[rank].bytes, NCCL_UINT8, rank, self->communicator,
                                   stream);
        if (taken[rank].bytes && result == NCCL_SUCCESS)
            result = nccl.ncclRecv(taken[rank].data, taken[rank].bytes, NCCL_UINT8, rank, self->communicator,
                                   stream);
    }
    int ended = nccl.ncclGroupEnd();
    return nccl_status(result == NCCL_SUCCESS ? ended : result, "exchanging tokens");
}

status nccl_group_step_aside(const nccl_group *self, cudaStream_t *stream) {
    CUDA_TRY(cudaEventRecord(self->values_ready, *stream));
    *stream = self->side;
    return cuda_status(cudaStreamWaitEvent(self->side, self->values_ready, 0), "starting a collective");
}

status nccl_group_gather(const nccl_group *self, cudaStream_t stream, const void *own, void *all,
                         size_t own_bytes) {
    return nccl_status(nccl.ncclAllGather(own, all, own_bytes, NCCL_UINT8, self->communicator, stream),
                       "gathering the ranks' logits");
}

// Joining cannot be interrupted, so it has a thread, which is abandoned along with this if time runs out.
typedef struct {
    nccl_group group;
    group_id id;
    int gpu, rank;
    bool exchanges;
    status result;
    char message[STATUS_MESSAGE_BYTES];
} joining;

static status exchange_scratch(const nccl_group *group, uint8_t *scratch, size_t bytes) {
    nccl_block blocks[2 * MAX_RANKS];
    bytes /= COUNT_OF(blocks);
    for (size_t i = 0; i < COUNT_OF(blocks); i++) blocks[i] = (nccl_block){scratch + i * bytes, bytes};
    return nccl_group_exchange(group, cudaStreamPerThread, blocks, blocks + MAX_RANKS);
}

// NCCL picks an algorithm by a message's size, and connects for each when it is first used.
static status connect_ranks(const joining *self) {
    enum { SMALLEST_BYTES = 1 << 10, LARGEST_BYTES = 16 << 20 };
    void *scratch = NULL;
    CUDA_TRY(cudaMalloc(&scratch, LARGEST_BYTES));
    status result = STATUS_OK;
    for (size_t bytes = SMALLEST_BYTES; result == STATUS_OK && bytes <= LARGEST_BYTES; bytes *= 4) {
        size_t share = bytes / MAX_RANKS;
        result = nccl_group_sum(&self->group, cudaStreamPerThread, scratch, bytes / sizeof(uint16_t));
        if (result == STATUS_OK)
            result = nccl_group_gather(&self->group, cudaStreamPerThread,
                                       (uint8_t *)scratch + (size_t)self->rank * share, scratch, share);
        if (result == STATUS_OK && self->exchanges) result = exchange_scratch(&self->group, scratch, bytes);
    }
    if (result == STATUS_OK)
        result = cuda_status(cudaStreamSynchronize(cudaStreamPerThread), "connecting the ranks");
    cudaFree(scratch);
    return result;
}

static void *join(void *context) {
    joining *self = context;
    cudaSetDevice(self->gpu);
    self->result = nccl_status(
        nccl.ncclCommInitRank(&self->group.communicator, (int)self->group.ranks, self->id, self->rank),
        "joining the ranks (NCCL_DEBUG=WARN says why)");
    if (self->result == STATUS_OK) self->result = connect_ranks(self);
    snprintf(self->message, sizeof self->message, "%s", status_message());
    return NULL;
}

static status open_side(nccl_group *self) {
    int lowest, highest;
    CUDA_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    CUDA_TRY(cudaStreamCreateWithPriority(&self->side, cudaStreamNonBlocking, highest));
    for (size_t i = 0; i < COUNT_OF(self->ended); i++)
        CUDA_TRY(cudaEventCreateWithFlags(&self->ended[i], cudaEventDisableTiming));
    return cuda_status(cudaEventCreateWithFlags(&self->values_ready, cudaEventDisableTiming),
                       "making an event");
}

status nccl_group_join(nccl_group *self, const group_id *id, const program *code, bool exchanges,
                       double timeout_s) {
    TRY(load_nccl());
    int gpu = 0;
    CUDA_TRY(cudaGetDevice(&gpu));
    joining *job = NEW(joining);
    *job = (joining){.group = {.timeout_s = timeout_s, .ranks = code->ranks},
                     .id = *id,
                     .gpu = gpu,
                     .rank = (int)code->rank,
                     .exchanges = exchanges};
    pthread_t thread;
    if (pthread_create(&thread, NULL, join, job) != 0) {
        free(job);
        return fail(STATUS_RESOURCE_EXHAUSTED, "cannot start a thread: raise the limit on processes");
    }
    struct timespec deadline = {.tv_sec = time(NULL) + (time_t)timeout_s + 2};
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        return fail(STATUS_DEADLINE_EXCEEDED,
                    "the ranks did not all join within %g s: check that they run, and can reach each other",
                    timeout_s);
    }
    *self = job->group;
    status result = job->result == STATUS_OK ? open_side(self) : fail(job->result, "%s", job->message);
    free(job);
    return result;
}

void nccl_group_leave(nccl_group *self, bool stuck) {
    if (self->communicator) (stuck ? nccl.ncclCommAbort : nccl.ncclCommDestroy)(self->communicator);
    if (self->side) cudaStreamDestroy(self->side);
    cudaEvent_t events[] = {self->values_ready, self->ended[0], self->ended[1]};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i]) cudaEventDestroy(events[i]);
}

status nccl_group_check(const nccl_group *self, double waited_s) {
    int error = NCCL_SUCCESS;
    nccl.ncclCommGetAsyncError(self->communicator, &error);
    TRY(nccl_status(error, "waiting for another rank"));
    if (waited_s <= self->timeout_s) return STATUS_OK;
    return fail(STATUS_DEADLINE_EXCEEDED, "a step has waited %g s for another rank, which must have stopped",
                self->timeout_s);
}
