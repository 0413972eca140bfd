// The contract between the engine and a compute backend.
//
// A device owns one page pool. An executor is a program loaded on a device, with its buffers and its own
// queue of steps; a device may have one for each role. The order of use is open, load, create_pool, start,
// with join before start for one rank of several.
// One thread makes every call. Launches and copies return at once, having copied what their arguments point
// to; the backend calls `wake` when there is something to poll. A failed launch or poll is fatal to the
// device.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"
#include "common/compute/program.h"
#include "common/compute/sampling.h"
#include "common/compute/step.h"

enum {
    COPIES_IN_FLIGHT = 64,
    PIECE_MAX_PAGES = 512,
    PIECE_HEADER_BYTES = 256,  // holds the checksum
    GROUP_ID_BYTES = 128,
};

typedef struct device device;
typedef struct executor executor;

typedef struct {
    uint32_t index;               // which GPU
    uint32_t threads;             // for the CPU backend; 0 for one on each core that the process may use
    bool portable_kernels;        // use no kernel that needs Hopper, AVX2 or AVX-512
    void (*wake)(void *context);  // called from any thread; may be NULL
    void *wake_context;
} device_options;

typedef struct {
    char name[96];          // such as "NVIDIA H100 80GB HBM3"
    const char *kv_layout;  // names the bytes of a block; only workers that agree on it exchange pages
    bool has_fp8;
    uint64_t free_bytes;  // now
    // The maker's peak figures, dense; 0 where unknown.
    double peak_bytes_per_s, peak_16bit_flops, peak_8bit_flops;
} device_info;

typedef enum { POOL_FILL_RANDOM, POOL_FILL_NAN } pool_fill;

// Some layers and heads of some pages. In staging it is a header, then blocks as [layer][page][head].
typedef struct {
    uint32_t first_layer, layer_count;
    uint32_t first_head, head_count;
    uint32_t page_count;
    const uint32_t *pages;
    uint64_t checksum_seed;
    void *staging;  // 256-byte aligned, inside memory from staging_create()
    uint64_t tag;   // comes back from poll_copy()
} kv_piece;

typedef struct {
    uint64_t tag;
    bool intact;  // false if a scattered piece failed its checksum
} copy_result;

// What the ranks of a group need to find each other. It is a secret of theirs.
typedef struct {
    uint8_t bytes[GROUP_ID_BYTES];
} group_id;

// out[i][j] += factor * the sum over k of left[i][k] * right[j][k], in FP32 and host memory.
typedef struct {
    uint32_t rows, columns, depth;
    float factor;
    const float *left, *right;
    float *out;
    size_t left_stride, right_stride, out_stride;  // from one row to the next, in floats
} dense_product;

typedef struct {
    const char *name;  // "cpu" or "cuda"
    status (*open)(const device_options *options, device **out);
    void (*close)(device *self);  // after unloading its executors
    void (*describe)(device *self, device_info *info);
    // Lets the calling thread, which may be any, hand this device's memory to other libraries.
    void (*attach_thread)(device *self);

    // The device memory that load() would take: all of it, and the weights' share.
    void (*measure)(device *self, const program *code, const step_limits *limits, uint64_t *total_bytes,
                    uint64_t *weight_bytes);
    status (*load)(device *self, const program *code, const step_limits *limits, executor **out);
    void (*unload)(executor *self);  // waits for its steps

    size_t (*block_bytes)(const kv_shape *shape);  // a multiple of 16
    status (*create_pool)(device *self, const kv_shape *shape, uint32_t page_count);
    // Overwrites every page and waits: plausible values for benchmarks, or NaN for tests.
    void (*fill_pool)(device *self, pool_fill fill);
    // On rank 0, once for each group. The other ranks will reach it at `host`, a numeric address of its own.
    status (*make_group_id)(device *self, const char *host, group_id *out);
    // Waits for the executor's namesakes on all the program's ranks, which from now on must be given the same
    // calls in the same order. Waiting for a rank longer than `timeout_s`, here or in a step, is a failure,
    // and so is losing one.
    status (*join)(executor *self, const group_id *id, double timeout_s);
    // Does all one-time work, so that no step stalls on first use. Leaves the pages as they are.
    status (*start)(executor *self);
    // Makes `self` the draft model of `target`, which is on another device with the same index. Both are
    // started and have had no step. From now on their steps can take each other's tokens, as relay.h says,
    // and `self` may have DRAFT_STEPS_IN_FLIGHT. Either may be unloaded first, and then the other takes no
    // more steps.
    status (*pair)(executor *self, executor *target);

    // These three take effect in the order of the calls.
    // `history` holds the slot's tokens below the start of its first step. Only penalties read it.
    void (*set_slot)(executor *self, uint32_t slot, const sampler *settings, const int32_t *history,
                     uint32_t history_length);
    void (*copy_page)(executor *self, uint32_t source, uint32_t target);
    // At most STEPS_IN_FLIGHT steps may be launched and not yet polled.
    status (*launch)(executor *self, const step *batch);
    // Takes the oldest step's result if it has ended, or with `wait` once it has.
    status (*poll)(executor *self, bool wait, bool *ended, step_result *result);

    // Its own allocation, in device memory or, with `on_host`, in pinned host memory.
    status (*staging_create)(device *self, size_t bytes, bool on_host, void **out);
    void (*staging_destroy)(device *self, void *staging, bool on_host);
    // Copies run beside steps; at most COPIES_IN_FLIGHT may be started and not yet polled.
    // Pages to staging. If `writer` is not NULL, the copy starts once every step launched on it so far has
    // written the piece's layers, which may be long before the last of them ends.
    status (*gather)(device *self, const kv_piece *piece, executor *writer);
    // Staging to pages, which no step in flight may name. The pages are written even if the checksum fails.
    status (*scatter)(device *self, const kv_piece *piece);
    // Takes the result of a copy that has ended, if any. Gathers end in order, and so do scatters.
    status (*poll_copy)(device *self, bool *ended, copy_result *result);

    // How many tokens OP_EXPERT_GATE_UP has had for each expert, on any rank, as [layer][expert] and as of
    // some recent step. Waits for no step.
    void (*count_routes)(executor *self, uint64_t *counts);
    // For calibration. Waits for the result.
    status (*multiply)(device *self, const dense_product *product);
} backend;

static inline size_t kv_piece_bytes(const kv_piece *piece, size_t block_bytes) {
    return PIECE_HEADER_BYTES +
           (size_t)piece->layer_count * piece->page_count * piece->head_count * block_bytes;
}
