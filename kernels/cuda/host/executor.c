#include "kernels/cuda/host/executor.h"

#include <nvtx3/nvToolsExt.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "kernels/cuda/host/lane.h"

enum {
    // What the driver takes for graphs, green contexts and cuBLASLt's kernels, beyond our own allocation.
    DRIVER_BYTES = 256 << 20,
    // The driver queues a copy this small without waiting for the stream, even from pageable memory.
    INLINE_COPY_BYTES = 32 << 10,
    NCCL_BYTES = 768 << 20,  // its buffers and kernels
};

typedef struct {
    step_buffers buffers;
    step_shape shape;
    bool want_logits, want_profile;
    float *logits;  // pinned like the next; made when first wanted
    uint64_t *stamps;
    taps taps;
} flight;

struct executor {
    device *owner;
    bool decodes, shares;  // the second if the other role has an executor on this device
    device_model model;
    lane lanes[SHARE_LEVELS];
    const lane *lane;  // of the newest step
    cudaEvent_t lane_left;
    fence_queue fences;
    cudaEvent_t *layer_written;
    bool layers_marked;  // by the newest step
    executor *partner;
    bool drafts;
    flight flights[DRAFT_STEPS_IN_FLIGHT];
    op_time *op_times;
};

static const launch_site *own_site(const executor *self) { return &self->lane->place.site; }

static uint32_t flight_count(const executor *self) {
    return self->drafts ? DRAFT_STEPS_IN_FLIGHT : STEPS_IN_FLIGHT;
}

static uint32_t *role_count(const executor *self) {
    return self->decodes ? &self->owner->decode_executors : &self->owner->prefill_executors;
}

static status open_lane(executor *self, uint32_t level, uint32_t prefill_sms) {
    return partition_open(&self->lanes[level].place, self->owner->options.index, &self->owner->gpu,
                          prefill_sms, self->decodes);
}

void executor_measure(device *owner, const program *code, const step_limits *limits, uint64_t *total_bytes,
                      uint64_t *weight_bytes) {
    device_model model;
    model_measure(&model, &owner->gpu, code, limits);
    *total_bytes = model.total_bytes + DRIVER_BYTES + (code->ranks > 1 ? NCCL_BYTES : 0);
    *weight_bytes = model.weight_bytes;
    model_unload(&model);
}

static void place_flight(flight *self, const device_model *model, arena *memory) {
    self->buffers.upload = arena_take(memory, model->step_bytes);
    self->buffers.drawn = ARENA_ARRAY(memory, int32_t, model->limits.outputs);
    self->buffers.fed = ARENA_ARRAY(memory, int32_t, model->limits.outputs);
    self->buffers.logprobs = ARENA_ARRAY(memory, row_logprobs, model->limits.outputs);
    self->stamps = ARENA_ARRAY(memory, uint64_t, model_stamp_count(model));
}

static status open_flight(flight *self, const device_model *model) {
    arena memory = {.alignment = 256};
    place_flight(self, model, &memory);
    CUDA_TRY(cudaMallocHost((void **)&memory.base, memory.used));
    memory.used = 0;
    place_flight(self, model, &memory);
    return STATUS_OK;
}

static status prepare(executor *self, const program *code, const step_limits *limits) {
    TRY(open_lane(self, 0, 0));
    CUDA_TRY(cudaEventCreateWithFlags(&self->lane_left, cudaEventDisableTiming));
    TRY(model_load(&self->model, own_site(self), code, limits));
    for (size_t i = 0; i < STEPS_IN_FLIGHT; i++) TRY(open_flight(&self->flights[i], &self->model));
    for (uint32_t i = 0; i < code->kv.layers; i++)
        CUDA_TRY(cudaEventCreateWithFlags(&self->layer_written[i], cudaEventDisableTiming));
    return fences_start(&self->fences, &self->owner->options);
}

status executor_load(device *owner, const program *code, const step_limits *limits, executor **out) {
    executor *self = NEW(executor);
    self->owner = owner;
    self->decodes = limits->outputs > 0;
    self->lane = &self->lanes[0];
    ++*role_count(self);
    self->layer_written = NEW_ARRAY(cudaEvent_t, code->kv.layers + 1);
    self->op_times = NEW_ARRAY(op_time, code->op_count);
    device_attach_thread(owner);
    status result = prepare(self, code, limits);
    if (result == STATUS_OK)
        *out = self;
    else
        executor_unload(self);
    return result;
}

void executor_unload(executor *self) {
    fences_stop(&self->fences);
    --*role_count(self);
    if (self->lane_left) cudaEventDestroy(self->lane_left);
    for (cudaEvent_t *event = self->layer_written; *event; event++) cudaEventDestroy(*event);
    // In this order, since freeing memory waits for a collective, which may never end by itself.
    bool stuck = self->model.group.communicator && cudaStreamQuery(own_site(self)->stream) != cudaSuccess;
    for (size_t i = 0; i < SHARE_LEVELS; i++) lane_close(&self->lanes[i]);
    nccl_group_leave(&self->model.group, stuck);
    // The partner's steps may still read this executor's slots, and may have been waiting for that
    // collective.
    if (self->partner) {
        fences_drain(&self->partner->fences);
        self->partner->partner = NULL;
    }
    model_unload(&self->model);
    for (size_t i = 0; i < flight_count(self); i++) {
        cudaFreeHost(self->flights[i].buffers.upload);
        cudaFreeHost(self->flights[i].logits);
        taps_free(&self->flights[i].taps, &self->model);
    }
    free((void *)self->layer_written);
    free(self->op_times);
    free(self);
}

status executor_join(executor *self, const group_id *id, double timeout_s) {
    TRY(nccl_group_join(&self->model.group, id, &self->model.shape, self->model.experts.parcels != NULL,
                        timeout_s));
    self->fences.group = &self->model.group;
    return STATUS_OK;
}

status executor_start(executor *self) {
    const device *owner = self->owner;
    // Ranks that divided their GPUs differently would all wait for the slowest.
    self->shares = self->model.shape.ranks <= 1 && owner->prefill_executors == 1 &&
                   owner->decode_executors == 1 &&
                   share_prefill_sms(owner->gpu.sm_count, SHARE_LEVELS - 1) > 0;
    for (uint32_t level = 0; level < (self->shares ? SHARE_LEVELS : 1); level++) {
        if (level) TRY(open_lane(self, level, share_prefill_sms(owner->gpu.sm_count, level)));
        TRY(lane_start(&self->lanes[level], &self->model, &owner->pool, &self->flights[0].buffers));
    }
    return STATUS_OK;
}

status executor_pair(executor *self, executor *target) {
    static_assert((int)DRAFT_STEPS_IN_FLIGHT <= FENCES_IN_FLIGHT);
    ASSERT(self->fences.placed == 0 && self->owner->options.index == target->owner->options.index);
    self->drafts = true;
    self->partner = target;
    target->partner = self;
    for (size_t i = STEPS_IN_FLIGHT; i < flight_count(self); i++)
        TRY(open_flight(&self->flights[i], &self->model));
    return STATUS_OK;
}

// A failure here is sticky, and the next launch reports it.
static void upload_now(executor *self, void *target, const void *source, size_t bytes) {
    for (size_t at = 0; at < bytes; at += INLINE_COPY_BYTES)
        cudaMemcpyAsync((uint8_t *)target + at, (const uint8_t *)source + at,
                        MIN(bytes - at, INLINE_COPY_BYTES), cudaMemcpyHostToDevice, own_site(self)->stream);
}

void executor_set_slot(executor *self, uint32_t slot, const sampler *settings, const int32_t *history,
                       uint32_t history_length) {
    const device_slots *slots = &self->model.slots;
    ASSERT(slot < self->model.limits.sequences && history_length <= slots->context);
    ASSERT(settings->stop_token_count <= MAX_STOP_TOKENS && settings->bias_count <= MAX_LOGIT_BIASES);
    slot_sampler whole = {.settings = *settings};
    for (uint32_t i = 0; i < settings->stop_token_count; i++) whole.stop_tokens[i] = settings->stop_tokens[i];
    for (uint32_t i = 0; i < settings->bias_count; i++) whole.biases[i] = settings->biases[i];
    upload_now(self, slots->samplers + slot, &whole,
               offsetof(slot_sampler, biases) + settings->bias_count * sizeof(logit_bias));
    if (sampler_has_penalties(settings))
        upload_now(self, slots->history + (size_t)slot * slots->context, history,
                   history_length * sizeof *history);
}

void executor_copy_page(executor *self, uint32_t source, uint32_t target) {
    page_copy_launch(own_site(self), &self->owner->pool, source, target);
}

// Moves to the lane that the other role's load calls for, after all that this executor has queued so far.
static status choose_lane(executor *self, const step_shape *shape, prefill_load load) {
    if (!self->shares) return STATUS_OK;
    share_policy *policy = &self->owner->share;
    uint64_t blocks = (uint64_t)shape->pages * self->model.shape.kv.kv_heads;
    const lane *chosen =
        &self->lanes[self->decodes ? share_start_decode(policy, shape->tokens, blocks)
                                   : share_start_prefill(policy, shape->tokens, load, clock_now_us())];
    if (chosen == self->lane) return STATUS_OK;
    CUDA_TRY(cudaEventRecord(self->lane_left, own_site(self)->stream));
    self->lane = chosen;
    return cuda_status(cudaStreamWaitEvent(own_site(self)->stream, self->lane_left, 0), "changing lanes");
}

static status download_extras(executor *self, flight *own) {
    const device_model *model = &self->model;
    size_t row_bytes = model->shape.vocabulary * sizeof(float);
    if (own->want_profile)
        CUDA_TRY(cudaMemcpyAsync(own->stamps, model->stamps, model_stamp_count(model) * sizeof *own->stamps,
                                 cudaMemcpyDeviceToHost, own_site(self)->stream));
    if (!own->want_logits || own->shape.outputs == 0) return STATUS_OK;
    if (!own->logits) CUDA_TRY(cudaMallocHost((void **)&own->logits, row_bytes * model->limits.outputs));
    return cuda_status(
        cudaMemcpy2DAsync(own->logits, row_bytes, model->logits, model->logit_width * sizeof(float),
                          row_bytes, own->shape.outputs, cudaMemcpyDeviceToHost, own_site(self)->stream),
        "reading logits");
}

// The upload goes first, so that it overlaps the partner's step.
static status upload_step(executor *self, const step *batch, const flight *own) {
    const executor *partner = self->partner;
    relay_arguments amendments = {.own = self->model.slots,
                                  .partner = partner ? partner->model.slots : (device_slots){},
                                  .drafts = self->drafts,
                                  .vocabulary = self->model.shape.vocabulary};
    TRY(lane_upload(self->lane, &self->model, batch, &own->shape, &own->buffers, &amendments));
    if (partner && partner->fences.taken < partner->fences.placed &&
        step_follows_partner(batch, self->drafts))
        CUDA_TRY(cudaStreamWaitEvent(own_site(self)->stream, fences_newest(&partner->fences), 0));
    return amendments.sequence_count > 0 ? relay_launch(own_site(self), &amendments) : STATUS_OK;
}

static status launch_step(executor *self, const step *batch) {
    ASSERT(self->fences.placed - self->fences.taken < flight_count(self));
    const device_model *model = &self->model;
    flight *own = &self->flights[self->fences.placed % flight_count(self)];
    own->shape = step_measure(model, batch);
    own->want_logits = batch->want_logits;
    own->want_profile = batch->want_profile;
    TRY(choose_lane(self, &own->shape, batch->load));
    TRY(upload_step(self, batch, own));
    if (own->want_profile)
        CUDA_TRY(cudaMemsetAsync(model->stamps, 0, model_stamp_count(model) * sizeof *model->stamps,
                                 own_site(self)->stream));
    if (batch->residual)
        TRY(taps_write_residual(model, own_site(self)->stream, batch->residual, own->shape.tokens));
    cudaGraphExec_t graph = lane_find_graph(self->lane, model, &own->shape);
    self->layers_marked = !graph;
    if (graph)
        CUDA_TRY(cudaGraphLaunch(graph, own_site(self)->stream));
    else
        TRY(forward_launch(
            model, own_site(self), &self->owner->pool, &own->shape,
            &(forward_options){self->layer_written, batch->residual ? &own->taps : NULL, false}));
    TRY(download_extras(self, own));
    return fences_place(&self->fences, own_site(self)->stream);
}

status executor_launch(executor *self, const step *batch) {
    nvtxRangePushA(self->decodes ? "decode step" : "prefill step");
    status result = launch_step(self, batch);
    nvtxRangePop();
    return result;
}

// A phase lasts until the next one that has a kernel starts.
static void read_stamps(const uint64_t *stamps, uint32_t op_count, op_time *times) {
    uint64_t end_ns = stamps[(size_t)2 * op_count];
    for (uint32_t i = 2 * op_count; i-- > 0;) {
        float ms = stamps[i] && end_ns ? (float)(int64_t)(end_ns - stamps[i]) * 1e-6F : 0;
        *(i % 2 ? &times[i / 2].main_ms : &times[i / 2].prepare_ms) = ms;
        if (stamps[i]) end_ns = stamps[i];
    }
}

status executor_poll(executor *self, bool wait, bool *ended, step_result *result) {
    TRY(fences_take(&self->fences, wait, ended));
    if (!*ended) return STATUS_OK;
    if (self->shares && self->decodes) share_end_decode(&self->owner->share);
    if (self->shares && !self->decodes) share_end_prefill(&self->owner->share, clock_now_us());
    const flight *own = &self->flights[(self->fences.taken - 1) % flight_count(self)];
    if (own->want_profile) read_stamps(own->stamps, self->model.shape.op_count, self->op_times);
    *result = (step_result){.output_count = own->shape.outputs,
                            .tokens = own->buffers.drawn,
                            .fed = own->buffers.fed,
                            .logprobs = own->buffers.logprobs,
                            .logits = own->want_logits ? own->logits : NULL,
                            .op_times = own->want_profile ? self->op_times : NULL,
                            .inputs = (const float *const *)own->taps.inputs,
                            .residual = own->taps.residual};
    return STATUS_OK;
}

// A failure here is sticky, and the next step reports it.
void executor_count_routes(executor *self, uint64_t *counts) {
    const program *shape = &self->model.shape;
    cudaMemcpyAsync(counts, self->model.experts.totals, sizeof *counts * shape->kv.layers * shape->experts,
                    cudaMemcpyDeviceToHost, cudaStreamPerThread);
    cudaStreamSynchronize(cudaStreamPerThread);
}

cudaEvent_t executor_layer_written(const executor *self, uint32_t layer) {
    if (self->fences.placed == self->fences.taken) return NULL;
    return self->layers_marked ? self->layer_written[layer] : fences_newest(&self->fences);
}
