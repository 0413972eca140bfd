// The module's two exported symbols, which kernels/backends.c looks up.
#include "kernels/cuda/host/executor.h"

status baton_cuda_count(uint32_t *gpu_count);

status baton_cuda_count(uint32_t *gpu_count) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    *gpu_count = error == cudaSuccess ? (uint32_t)count : 0;
    if (error == cudaErrorInsufficientDriver)
        return fail(STATUS_FAILED_PRECONDITION,
                    "CUDA 13 needs NVIDIA's driver 580 or later: install it, or use --device cpu");
    return error == cudaErrorNoDevice ? STATUS_OK : cuda_status(error, "looking for GPUs");
}

static status gather(device *self, const kv_piece *piece, executor *writer) {
    uint32_t last_layer = piece->first_layer + piece->layer_count - 1;
    return device_gather(self, piece, writer ? executor_layer_written(writer, last_layer) : NULL);
}

// NCCL takes its interface from NCCL_SOCKET_IFNAME.
static status make_group_id(device *self, const char *host, group_id *out) {
    (void)host;
    device_attach_thread(self);
    return nccl_group_make_id(out);
}

static status multiply(device *self, const dense_product *product) {
    return blas_multiply_host(&self->blas, product);
}

const backend baton_cuda_backend = {
    .name = "cuda",
    .open = device_open,
    .close = device_close,
    .describe = device_describe,
    .attach_thread = device_attach_thread,
    .measure = executor_measure,
    .load = executor_load,
    .unload = executor_unload,
    .block_bytes = device_block_bytes,
    .create_pool = device_create_pool,
    .fill_pool = device_fill_pool,
    .make_group_id = make_group_id,
    .join = executor_join,
    .start = executor_start,
    .pair = executor_pair,
    .set_slot = executor_set_slot,
    .copy_page = executor_copy_page,
    .launch = executor_launch,
    .poll = executor_poll,
    .staging_create = device_staging_create,
    .staging_destroy = device_staging_destroy,
    .gather = gather,
    .scatter = device_scatter,
    .poll_copy = device_poll_copy,
    .count_routes = executor_count_routes,
    .multiply = multiply,
};
