#include "common/worker/rig.h"

#include "common/base/log.h"
#include "common/model/builder.h"

// Allocators round up, and a GPU's graphs and libraries take memory that no program accounts for. By
// default the pool grows up to the first share, and only what the worker cannot do without goes beyond it.
static const double ROOMY_MEMORY_SHARE = 0.96, TIGHT_MEMORY_SHARE = 0.99;

const option device_option_table[] = {
    {"device", OPTION_CHOICE, offsetof(device_settings, backend), "auto|cpu|cuda", "auto",
     "Where to compute; auto takes a GPU if there is one"},
    {"gpu", OPTION_COUNT, offsetof(device_settings, device.index), "INDEX", "0", "Which GPU to use"},
    {"threads", OPTION_COUNT, offsetof(device_settings, device.threads), "N", "0",
     "Threads of the CPU backend; 0 for one on each core"},
    {"portable-kernels", OPTION_FLAG, offsetof(device_settings, device.portable_kernels), NULL, NULL,
     "Use no kernel that needs Hopper, AVX2 or AVX-512"},
    {},
};

kv_shape rig_kv_shape(const model *source, kv_format format) {
    const model_config *config = &source->config;
    return (kv_shape){config->layers, config->kv_heads, config->head_size, format};
}

kv_shape rig_rank_kv_shape(const rig_options *options) {
    kv_shape shape = rig_kv_shape(options->model, options->formats.kv);
    shape.kv_heads = shard_heads(shape.kv_heads, options->place.rank, options->place.ranks).count;
    return shape;
}

uint64_t rig_page_bytes(const backend *compute, const kv_shape *shape) {
    return (uint64_t)shape->layers * shape->kv_heads * compute->block_bytes(shape);
}

static double gigabytes(uint64_t bytes) { return (double)bytes / 1e9; }

static status build_programs(rig *self, const rig_options *options) {
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (options->limits[role].tokens == 0) continue;
        if (self->formats.weights[role] == WEIGHTS_FP8 && !self->info.has_fp8) {
            log_warning("%s has no FP8 arithmetic, so %s uses BF16 weights", self->info.name,
                        model_role_name(role));
            self->formats.weights[role] = WEIGHTS_BF16;
        }
        TRY(program_build(options->model, role, &self->formats, &options->place, &self->programs[role]));
    }
    return STATUS_OK;
}

static status size_pool(rig *self, const rig_options *options) {
    uint64_t fixed_bytes = options->spare_bytes, weight_bytes = 0;
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (!self->programs[role]) continue;
        uint64_t total_bytes;
        self->backend->measure(self->device, self->programs[role], &options->limits[role], &total_bytes,
                               &self->weight_bytes[role]);
        fixed_bytes += total_bytes;
        weight_bytes += self->weight_bytes[role];
    }
    double free_bytes = (double)self->info.free_bytes, share = options->memory_share;
    uint64_t usable_bytes = (uint64_t)(free_bytes * (share > 0 ? share : TIGHT_MEMORY_SHARE));
    uint64_t pool_bytes = MAX(options->min_pages, 1) * self->page_bytes;
    if (fixed_bytes + pool_bytes > usable_bytes) {
        return fail(
            STATUS_RESOURCE_EXHAUSTED,
            "%s does not fit on %s: it needs %.2f GB (weights %.2f, buffers %.2f, KV cache %.2f), and "
            "may use %.2f GB of the %.2f GB free. Choose a smaller model, weight format, batch, "
            "context or KV cache, or free some memory",
            options->model->name, self->info.name, gigabytes(fixed_bytes + pool_bytes),
            gigabytes(weight_bytes), gigabytes(fixed_bytes - weight_bytes), gigabytes(pool_bytes),
            gigabytes(usable_bytes), gigabytes(self->info.free_bytes));
    }
    uint64_t bound = options->max_pages ? options->max_pages : INT32_MAX;
    if (share == 0) usable_bytes = MAX((uint64_t)(free_bytes * ROOMY_MEMORY_SHARE), fixed_bytes + pool_bytes);
    self->pages = (uint32_t)MIN((usable_bytes - fixed_bytes) / self->page_bytes, bound);
    return STATUS_OK;
}

status rig_prepare(const rig_options *options, rig *out) {
    *out =
        (rig){.backend = options->backend, .formats = options->formats, .shape = rig_rank_kv_shape(options)};
    out->page_bytes = rig_page_bytes(out->backend, &out->shape);
    TRY(out->backend->open(&options->device, &out->device));
    out->backend->describe(out->device, &out->info);
    TRY(build_programs(out, options));
    return size_pool(out, options);
}

status rig_load(rig *self, const rig_options *options) {
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (!self->programs[role]) continue;
        TRY(self->backend->load(self->device, self->programs[role], &options->limits[role],
                                &self->executors[role]));
    }
    return self->backend->create_pool(self->device, &self->shape, self->pages);
}

status rig_start(rig *self) {
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (self->executors[role]) TRY(self->backend->start(self->executors[role]));
    }
    return STATUS_OK;
}

status rig_open(const rig_options *options, rig *out) {
    status result = rig_prepare(options, out);
    if (result == STATUS_OK) result = rig_load(out, options);
    if (result == STATUS_OK) result = rig_start(out);
    if (result != STATUS_OK) rig_close(out);
    return result;
}

void rig_close(rig *self) {
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        if (self->executors[role]) self->backend->unload(self->executors[role]);
        program_free(self->programs[role]);
    }
    if (self->device) self->backend->close(self->device);
    *self = (rig){};
}

status rig_run_step(const rig *self, model_role role, const step *batch, step_result *result) {
    bool ended;
    TRY(self->backend->launch(self->executors[role], batch));
    return self->backend->poll(self->executors[role], true, &ended, result);
}
