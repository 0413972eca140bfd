#include "common/worker/equipment.h"

#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/model/pairing.h"
#include "common/model/placement.h"
#include "common/worker/agreement.h"
#include "common/worker/hello.h"
#include "common/worker/interface.h"

typedef struct {
    uint32_t batch;
    uint32_t replay_tokens;  // in a decode step, beyond one for each sequence
    uint32_t step_tokens, shared_step_tokens;
    uint64_t kv_bytes, draft_kv_bytes;  // 0 for all that is left
} default_sizes;

static const default_sizes gpu_sizes = {1024, 512, 4096, 0, 0, 2ULL << 30};
static const default_sizes cpu_sizes = {128, 128, 256, 64, 2ULL << 30, 512ULL << 20};

enum {
    LEAST_CONTEXT = 2048,            // a worker that cannot hold this much by default is refused
    PREFILL_TOKENS_PER_PROMPT = 16,  // a step of prompts that are shorter on average is left partly empty
    LEAST_OUTPUTS = 128,             // room for drafts and prompt scoring when --max-batch is small
    DRAFT_SEQUENCES = 16,
    STAGING_ALIGNMENT = 256,
};

static const default_sizes *sizes_for(const backend *compute) {
    return strcmp(compute->name, "cpu") == 0 ? &cpu_sizes : &gpu_sizes;
}

uint32_t worker_default_step_tokens(const backend *compute) { return sizes_for(compute)->step_tokens; }

static uint32_t pages_in(uint64_t bytes, uint64_t page_bytes) {
    return (uint32_t)MIN(bytes / page_bytes, INT32_MAX);
}

static void choose_limits(const worker_options *options, const worker_parts *parts,
                          const default_sizes *sizes, uint32_t context, step_limits limits[ROLE_COUNT]) {
    uint32_t tokens = options->step_tokens ? options->step_tokens : sizes->step_tokens;
    uint32_t batch = options->max_batch ? options->max_batch : sizes->batch;
    if (parts->roles[ROLE_PREFILL]) {
        limits[ROLE_PREFILL] =
            (step_limits){DIVIDE_UP(tokens, PREFILL_TOKENS_PER_PROMPT), tokens, 0, context};
    }
    if (parts->roles[ROLE_DECODE]) {
        limits[ROLE_DECODE] =
            (step_limits){batch, batch + sizes->replay_tokens, MAX(batch, LEAST_OUTPUTS), context};
    }
}

static status bound_pool(const worker_options *options, const default_sizes *sizes, uint32_t context,
                         uint64_t page_bytes, rig_options *wanted) {
    uint32_t context_pages = DIVIDE_UP(context, PAGE_TOKENS);
    if (options->kv_memory_bytes == 0) {
        wanted->min_pages =
            options->max_context ? context_pages : MIN(context_pages, LEAST_CONTEXT / PAGE_TOKENS);
        if (sizes->kv_bytes) wanted->max_pages = MAX(pages_in(sizes->kv_bytes, page_bytes), context_pages);
        return STATUS_OK;
    }
    uint32_t least_pages = options->max_context ? context_pages : 1;
    wanted->min_pages = wanted->max_pages = pages_in(options->kv_memory_bytes, page_bytes);
    if (wanted->max_pages >= least_pages) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT,
                "--kv-memory is %llu bytes, but a context of %u tokens takes %llu; raise it%s",
                (unsigned long long)options->kv_memory_bytes, least_pages * PAGE_TOKENS,
                (unsigned long long)(least_pages * page_bytes),
                options->max_context ? ", or lower --max-context" : "");
}

// Models of one family may pad the same tokens to different sizes, the smaller model to less.
static status check_draft_vocabulary(const model *draft, const model *target) {
    bool comparable = draft->has_tokenizer && target->has_tokenizer;
    uint32_t draft_size = draft->config.vocabulary, target_size = target->config.vocabulary;
    if (comparable ? draft_size > target_size : draft_size != target_size) {
        return fail(STATUS_INVALID_ARGUMENT,
                    "the draft model %s has a vocabulary of %u ids, and %s of %u; choose a draft model with "
                    "the same vocabulary",
                    draft->name, draft_size, target->name, target_size);
    }
    if (!comparable) return STATUS_OK;
    bool same;
    TRY(pairing_compare_vocabularies(draft, target, &same));
    if (same) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT,
                "the ids of the draft model %s stand for other text than those of %s; choose a draft model "
                "with the same vocabulary",
                draft->name, target->name);
}

// It goes first, on a device of its own with a small pool, so that the target's pool can take the rest.
static status open_draft(equipment *self, const worker_options *options, const default_sizes *sizes,
                         const rig_options *target) {
    model_options source = {.name = options->draft_model, .random_weights = options->model.random_weights};
    TRY(model_open(&source, MODEL_WITH_WEIGHTS, &self->draft_source));
    TRY(check_draft_vocabulary(self->draft_source, self->model));
    step_limits limits = {DRAFT_SEQUENCES, DRAFT_SEQUENCES * DRAFT_TOKENS_PER_SEQUENCE, DRAFT_SEQUENCES,
                          MIN(target->limits[ROLE_DECODE].context, self->draft_source->config.max_context)};
    kv_shape shape = rig_kv_shape(self->draft_source, KV_INT8);
    uint32_t pages = pages_in(sizes->draft_kv_bytes, rig_page_bytes(target->backend, &shape));
    rig_options wanted = {.backend = target->backend,
                          .device = target->device,
                          .model = self->draft_source,
                          .formats = {.weights[ROLE_DECODE] = WEIGHTS_INT4, .kv = KV_INT8},
                          .limits[ROLE_DECODE] = limits,
                          .max_pages = MIN(pages, DRAFT_SEQUENCES * DIVIDE_UP(limits.context, PAGE_TOKENS)),
                          .memory_share = options->memory_share};
    TRY(rig_open(&wanted, &self->draft_rig));
    self->draft = (draft_model){target->backend,
                                self->draft_rig.executors[ROLE_DECODE],
                                limits,
                                self->draft_rig.pages,
                                self->draft_source->config.vocabulary,
                                .feeds_target = self->place.ranks == 1};
    self->engine.draft = &self->draft;
    return STATUS_OK;
}

static status prepare_rigs(equipment *self, const worker_options *options, const worker_parts *parts,
                           const default_sizes *sizes, rig_options *wanted) {
    uint32_t context = options->max_context ? options->max_context : self->model->config.max_context;
    if (context > self->model->config.max_context) {
        return fail(STATUS_INVALID_ARGUMENT, "--max-context is %u, but %s was made for %u tokens; lower it",
                    context, self->model->name, self->model->config.max_context);
    }
    kv_shape shape = rig_rank_kv_shape(wanted);
    choose_limits(options, parts, sizes, context, wanted->limits);
    TRY(bound_pool(options, sizes, context, rig_page_bytes(parts->backend, &shape), wanted));
    wanted->spare_bytes = parts->transport->staging_bytes(parts->backend, &shape);
    if (options->draft_model && options->max_drafts > 0 && self->place.rank == 0)
        TRY(open_draft(self, options, sizes, wanted));
    return rig_prepare(wanted, &self->rig);
}

static void warn_of_short_context(const equipment *self, const rig_options *wanted) {
    uint64_t held = (uint64_t)self->rig.pages * PAGE_TOKENS;
    if (held < MAX(wanted->limits[ROLE_PREFILL].context, wanted->limits[ROLE_DECODE].context))
        log_warning("the KV cache holds %llu tokens, so that is the longest context",
                    (unsigned long long)held);
}

// The ranks of a host share its --host-memory.
static status size_host_tier(equipment *self, uint64_t bytes, uint32_t sharers) {
    engine_options *target = &self->engine;
    target->host_stride_bytes = ROUND_UP(PIECE_HEADER_BYTES + self->rig.page_bytes, STAGING_ALIGNMENT);
    target->host_pages = pages_in(bytes / sharers, target->host_stride_bytes);
    if (bytes == 0 || target->host_pages > 0) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "--host-memory is %llu bytes, but one page takes %zu; raise it",
                (unsigned long long)bytes, target->host_stride_bytes * sharers);
}

static status open_host_tier(equipment *self) {
    engine_options *target = &self->engine;
    status result = self->rig.backend->staging_create(
        self->rig.device, target->host_pages * target->host_stride_bytes, true, &target->host_memory);
    self->parts.host_memory = target->host_memory;
    self->parts.host_stride_bytes = target->host_stride_bytes;
    self->parts.host_pages = target->host_pages;
    return result == STATUS_OK ? result : fail(result, "%s; lower --host-memory", status_message());
}

static status open_own_port(equipment *self, const worker_options *options, const device_options *waking) {
    char interface[INTERFACE_NAME_BYTES] = "";
    if (options->advertise && !options->net_devices) TRY(interface_find(options->advertise, interface));
    self->parts.pool_pages = self->rig.pages;
    self->parts.heads = shard_heads(self->model->config.kv_heads, self->place.rank, self->place.ranks);
    kv_port_options wanted = {.backend = self->rig.backend,
                              .device = self->rig.device,
                              .shape = self->rig.shape,
                              .first_head = self->parts.heads.first,
                              .net_devices = interface[0] ? interface : options->net_devices,
                              .required_transports = options->required_transports,
                              .wake = waking->wake,
                              .wake_context = waking->wake_context};
    status result = self->parts.transport->open(&wanted, &self->parts.port);
    if (result != STATUS_FAILED_PRECONDITION || !options->required_transports) return result;
    log_error("staying unready: %s", status_message());
    return STATUS_OK;
}

static void close_own_port(equipment *self) {
    if (self->parts.port) self->parts.transport->close(self->parts.port);
    self->parts.port = NULL;
}

// The worker has a port only if every rank has one.
static status open_ports(equipment *self, const worker_options *options, const device_options *waking) {
    TRY(open_own_port(self, options, waking));
    uint8_t has_port[MAX_RANKS];
    TRY(group_share(self->group, &(uint8_t){self->parts.port != NULL}, sizeof(uint8_t), has_port));
    for (uint32_t rank = 0; rank < self->place.ranks; rank++) {
        if (!has_port[rank]) close_own_port(self);
    }
    if (!self->parts.port || self->place.rank > 0) return STATUS_OK;
    return group_port_open(&self->parts, self->model->config.kv_heads, &self->engine.port);
}

static status divide_model(equipment *self, const worker_options *options) {
    const model_config *config = &self->model->config;
    const rank_seat *seat = &options->seat;
    self->place =
        (rank_place){.rank = seat->rank, .ranks = seat->ranks, .spread_experts = seat->spread_experts};
    TRY(shard_check(config, &self->place));
    int length = snprintf(self->division, sizeof self->division, "--%s %u",
                          seat->spread_experts ? "ep" : "tp", seat->ranks);
    if (!options->ranks.expert_load) return STATUS_OK;
    uint8_t *expert_ranks;
    TRY(placement_read(config, seat->ranks, options->ranks.expert_load, &expert_ranks));
    self->place.expert_ranks = expert_ranks;
    uint64_t digest = 0;
    for (uint32_t i = 0; i < config->layers * config->experts; i++)
        digest = mix64(digest + 1 + expert_ranks[i]);
    snprintf(self->division + length, sizeof self->division - (size_t)length, " and the placement %016llx",
             (unsigned long long)digest);
    return STATUS_OK;
}

// Sharing the id also waits for the slowest rank to load, so that the timeout need not allow for that.
static status join_ranks(equipment *self, model_role kind, const step_limits *limits, double timeout_s) {
    const backend *compute = self->rig.backend;
    group_id own = {}, all[MAX_RANKS];
    if (self->place.rank == 0)
        TRY(compute->make_group_id(self->rig.device, group_leader_host(self->group), &own));
    TRY(group_share(self->group, &own, sizeof own, all));
    self->mirrors[kind] = (step_mirror){.group = self->group,
                                        .backend = compute,
                                        .executor = self->rig.executors[kind],
                                        .role = kind,
                                        .vocabulary = self->model->config.vocabulary,
                                        .pool_pages = self->rig.pages,
                                        .limits = *limits};
    return compute->join(self->rig.executors[kind], &all[0], timeout_s);
}

static status load_rig(equipment *self, const worker_options *options, const rig_options *wanted) {
    TRY(rig_load(&self->rig, wanted));
    for (model_role kind = 0; kind < ROLE_COUNT; kind++) {
        self->parts.executors[kind] = self->rig.executors[kind];
        if (self->rig.executors[kind] && self->place.ranks > 1)
            TRY(join_ranks(self, kind, &wanted->limits[kind], options->ranks.timeout_s));
    }
    TRY(rig_start(&self->rig));
    if (!self->engine.draft) return STATUS_OK;
    return self->draft.backend->pair(self->draft.executor, self->rig.executors[ROLE_DECODE]);
}

static void describe_engine(equipment *self, const worker_options *options, const worker_parts *parts,
                            const rig_options *wanted) {
    bool alone = self->place.ranks == 1;
    engine_options *target = &self->engine;
    target->backend = alone ? parts->backend : &mirror_backend;
    target->transport = &group_transport;
    target->shared_step_tokens = options->shared_step_tokens ? options->shared_step_tokens
                                                             : sizes_for(parts->backend)->shared_step_tokens;
    target->max_drafts = options->max_drafts;
    target->pages = self->rig.pages;
    target->vocabulary = self->model->config.vocabulary;
    hellos_write(self);
    for (model_role kind = 0; kind < ROLE_COUNT; kind++) {
        if (!parts->roles[kind]) continue;
        executor *steps = alone ? self->rig.executors[kind] : mirror_as_executor(&self->mirrors[kind]);
        target->roles[kind] =
            (role_options){parts->roles[kind], steps, wanted->limits[kind], &self->hellos[kind]};
    }
    warn_of_short_context(self, wanted);
}

status equipment_open(equipment *self, const worker_options *options, const worker_parts *parts,
                      const security *credentials, void (*wake)(void *context), void *wake_context) {
    // A host's first rank downloads the model and checks it before it starts the others.
    TRY(model_open(&options->model, MODEL_WEIGHTS_ON_DISK, &self->model));
    TRY(divide_model(self, options));
    TRY(group_form(&(meeting){&options->ranks, &options->seat, options->listen, credentials}, &self->group));
    self->parts = (rank_parts){.group = self->group, .transport = parts->transport};

    rig_options wanted = {.backend = parts->backend,
                          .device = options->device.device,
                          .model = self->model,
                          .place = self->place,
                          .formats = options->formats,
                          .memory_share = options->memory_share};
    wanted.device.wake = wake;
    wanted.device.wake_context = wake_context;
    TRY(prepare_rigs(self, options, parts, sizes_for(parts->backend), &wanted));
    TRY(size_host_tier(self, options->host_memory_bytes, options->seat.local_ranks));
    TRY(agreement_reach(self, options, wanted.limits));
    TRY(load_rig(self, options, &wanted));
    if (self->engine.host_pages) TRY(open_host_tier(self));
    TRY(open_ports(self, options, &wanted.device));
    if (self->place.rank == 0) describe_engine(self, options, parts, &wanted);
    return STATUS_OK;
}

void equipment_close(equipment *self) {
    group_dismiss(self->group);
    close_own_port(self);
    group_port_close(self->engine.port);
    parts_free(&self->parts);
    if (self->engine.host_memory)
        self->rig.backend->staging_destroy(self->rig.device, self->engine.host_memory, true);
    rig_close(&self->rig);
    rig_close(&self->draft_rig);
    for (model_role kind = 0; kind < ROLE_COUNT; kind++) mirror_free(&self->mirrors[kind]);
    group_close(self->group);
    free((void *)self->place.expert_ranks);
    model_close(self->draft_source);
    model_close(self->model);
}
