#include "kernels/cpu/device.h"

#include <stdio.h>

#include "common/base/memory.h"
#include "kernels/cpu/copier.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/dense.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/rendezvous.h"

// simd/table.c defines one of these each time it is compiled.
extern const cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx2_vnni, cpu_kernels_avx512,
    cpu_kernels_avx512_bf16;

enum { INSTRUCTION_SETS = 5, STAGING_ALIGNMENT = 256 };

// Fastest first. Returns how many there are.
static uint32_t list_usable_kernels(const cpu_kernels *usable[INSTRUCTION_SETS]) {
    uint32_t count = 0;
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("x86-64-v3");
    bool avx512 = __builtin_cpu_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && __builtin_cpu_supports("avx512bf16")) usable[count++] = &cpu_kernels_avx512_bf16;
    if (avx512) usable[count++] = &cpu_kernels_avx512;
    if (avx2 && __builtin_cpu_supports("avxvnni")) usable[count++] = &cpu_kernels_avx2_vnni;
    if (avx2) usable[count++] = &cpu_kernels_avx2;
#endif
    usable[count++] = &cpu_kernels_portable;
    return count;
}

const char *cpu_instruction_set(uint32_t index) {
    const cpu_kernels *usable[INSTRUCTION_SETS];
    return index < list_usable_kernels(usable) ? usable[index]->name : NULL;
}

status cpu_open_with(const device_options *options, uint32_t instruction_set, device **out) {
    const cpu_kernels *usable[INSTRUCTION_SETS];
    uint32_t count = list_usable_kernels(usable);
    ASSERT(instruction_set < count);
    device *self = NEW(device);
    self->options = *options;
    if (options->threads == 0) self->options.threads = host_core_count();
    self->kernels = options->portable_kernels ? &cpu_kernels_portable : usable[instruction_set];
    pthread_mutex_init(&self->lock, NULL);
    self->copies = copier_create(self);
    *out = self;
    return STATUS_OK;
}

static status open_device(const device_options *options, device **out) {
    return cpu_open_with(options, 0, out);
}

static void close_device(device *self) {
    copier_destroy(self->copies);
    dense_multiplier_destroy(self->multiplier);
    rendezvous_close_all(self);
    pool_destroy(&self->pages);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static void describe(device *self, device_info *info) {
    *info = (device_info){.kv_layout = "cpu-pairs-1", .has_fp8 = true, .free_bytes = host_free_bytes()};
    char processor[56];
    host_processor_name(processor, sizeof processor);
    snprintf(info->name, sizeof info->name, "%s (%s, %u thread%s)", processor, self->kernels->name,
             self->options.threads, self->options.threads == 1 ? "" : "s");
}

static void attach_thread(device *self) { (void)self; }

static status create_pool(device *self, const kv_shape *shape, uint32_t page_count) {
    return pool_create(&self->pages, shape, page_count);
}

static void fill_pool(device *self, pool_fill fill) { pool_overwrite(&self->pages, fill); }

static status staging_create(device *self, size_t bytes, bool on_host, void **out) {
    (void)self, (void)on_host;
    *out = aligned_alloc(STAGING_ALIGNMENT, ROUND_UP(bytes, STAGING_ALIGNMENT));
    if (*out) return STATUS_OK;
    return fail(STATUS_RESOURCE_EXHAUSTED, "cannot get %zu bytes for KV transfers: lower --kv-memory", bytes);
}

static void staging_destroy(device *self, void *staging, bool on_host) {
    (void)self, (void)on_host;
    free(staging);
}

const backend baton_cpu_backend = {
    .name = "cpu",
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .attach_thread = attach_thread,
    .measure = executor_measure,
    .load = executor_load,
    .unload = executor_unload,
    .block_bytes = pool_block_bytes,
    .create_pool = create_pool,
    .fill_pool = fill_pool,
    .make_group_id = rendezvous_make_id,
    .join = executor_join,
    .start = executor_start,
    .pair = executor_pair,
    .set_slot = executor_set_slot,
    .copy_page = executor_copy_page,
    .launch = executor_launch,
    .poll = executor_poll,
    .staging_create = staging_create,
    .staging_destroy = staging_destroy,
    .gather = copier_gather,
    .scatter = copier_scatter,
    .poll_copy = copier_poll,
    .count_routes = executor_count_routes,
    .multiply = dense_multiply,
};
