#include "common/worker/options.h"

#include "common/base/log.h"
#include "common/base/numbers.h"

#define FIELD(name) offsetof(worker_options, name)

enum { BATCH_LIMIT = 4096, STEP_TOKENS_LIMIT = 65536, DRAIN_TIMEOUT_LIMIT_S = 86400 };

const option worker_network_option_table[] = {
    {"listen", OPTION_TEXT, FIELD(listen), "HOST:PORT", NULL,
     "Where routers connect; port 0 takes a free one"},
    {"advertise", OPTION_TEXT, FIELD(advertise), "HOST:PORT", NULL,
     "Where other hosts reach this worker; KV uses that interface unless --net-devices is given"},
    {"net-devices", OPTION_TEXT, FIELD(net_devices), "LIST", NULL,
     "UCX devices for KV, such as mlx5_0:1,eth0 or all; with none, KV stays on this host"},
    {"metrics", OPTION_TEXT, FIELD(metrics), "HOST:PORT", NULL, "Serve /metrics, /healthz and /readyz here"},
    {},
};

const option worker_option_table[] = {
    {"max-context", OPTION_COUNT, FIELD(max_context), "TOKENS", NULL,
     "Prompt and output together; by default the model's limit, or what the KV cache holds"},
    {"kv-memory", OPTION_BYTES, FIELD(kv_memory_bytes), "BYTES", NULL,
     "Size of the KV cache on each rank; by default the rest of a GPU, or 2 GiB on a CPU"},
    {"memory-share", OPTION_NUMBER, FIELD(memory_share), "FRACTION", NULL,
     "How much of the device's free memory to use, weights included; by default nearly all"},
    {"require-transport", OPTION_TEXT, FIELD(required_transports), "LIST", NULL,
     "Stay unready rather than move KV by anything but these, such as cuda_ipc,rc"},
    {"drain-timeout", OPTION_NUMBER, FIELD(drain_timeout_s), "SECONDS", "30",
     "How long running requests may go on after SIGTERM"},
    {},
};

const option prefill_option_table[] = {
    {"step-tokens", OPTION_COUNT, FIELD(step_tokens), "TOKENS", NULL,
     "Prompt tokens in one prefill step; by default 4096 on a GPU and 256 on a CPU"},
    {"shared-step-tokens", OPTION_COUNT, FIELD(shared_step_tokens), "TOKENS", NULL,
     "The same beside a few streams of this process; by default 64 on a CPU, and no cut on a GPU"},
    {"host-memory", OPTION_BYTES, FIELD(host_memory_bytes), "BYTES", NULL,
     "Host memory that keeps prefixes evicted from the prefill cache; by default none"},
    {},
};

const option decode_option_table[] = {
    {"max-batch", OPTION_COUNT, FIELD(max_batch), "N", NULL,
     "Choices generated at once; by default 1024 on a GPU and 128 on a CPU"},
    {"max-drafts", OPTION_COUNT, FIELD(max_drafts), "N", "7",
     "Draft tokens verified for one choice in one step; 0 turns speculation off"},
    {"draft-model", OPTION_TEXT, FIELD(draft_model), "MODEL", NULL,
     "A small model with the same vocabulary that drafts tokens, in place of lookup"},
    {},
};

static status check_options(worker_options *self) {
    TRY(seat_find(&self->ranks, &self->seat));
    if (!self->listen && self->seat.rank == 0)
        return fail(STATUS_INVALID_ARGUMENT, "give --listen HOST:PORT, such as 127.0.0.1:50061");
    const option_range ranges[] = {
        {"memory-share", self->memory_share, 0, 1},
        {"drain-timeout", self->drain_timeout_s, 0, DRAIN_TIMEOUT_LIMIT_S},
        {"step-tokens", self->step_tokens, 0, STEP_TOKENS_LIMIT},
        {"max-batch", self->max_batch, 0, BATCH_LIMIT},
        {"max-drafts", self->max_drafts, 0, MAX_DRAFTS},
    };
    return options_check_ranges(ranges, COUNT_OF(ranges));
}

status worker_options_parse(const role_class *const roles[ROLE_COUNT], int argc, char **argv,
                            worker_options *out) {
    static const option none[] = {{}};
    command_line command = {
        "baton worker --listen HOST:PORT [OPTIONS]",
        "Runs both roles in one process, on one device and one KV cache. Give a router its "
        "address as both --prefill and --decode.",
        NULL, 0, 0};
    const option *format_table = format_option_table;
    if (!roles[ROLE_DECODE]) {
        command.usage = "baton-prefill --listen HOST:PORT [OPTIONS]";
        command.summary = "Computes the KV of prompts, and sends it to decode workers.";
        format_table = prefill_format_option_table;
    } else if (!roles[ROLE_PREFILL]) {
        command.usage = "baton-decode --listen HOST:PORT [OPTIONS]";
        command.summary = "Generates tokens from the KV that prefill workers send.";
        format_table = decode_format_option_table;
    }
    *out = (worker_options){};
    const option_group groups[] = {
        {model_option_table, &out->model},
        {roles[ROLE_DECODE] ? decode_model_option_table : none, &out->model},
        {worker_network_option_table, out},
        {format_table, &out->formats},
        {device_option_table, &out->device},
        {rank_option_table, &out->ranks},
        {rank_host_option_table, &out->ranks},
        {worker_option_table, out},
        {roles[ROLE_PREFILL] ? prefill_option_table : none, out},
        {roles[ROLE_DECODE] ? decode_option_table : none, out},
        {security_cluster_option_table, &out->security},
        log_option_group,
    };
    command.groups = groups;
    command.group_count = COUNT_OF(groups);
    TRY(options_parse(&command, argc, argv, NULL));
    return check_options(out);
}
