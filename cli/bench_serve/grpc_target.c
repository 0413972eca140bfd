#include "cli/bench_serve/target.h"
#include "common/base/memory.h"

typedef struct {
    load_target base;
    rpc_runtime *runtime;
    VECTOR(rpc_channel *) channels;
    size_t sent;
    int64_t timeout_ms;
} grpc_target;

typedef struct {
    const load_sink *sink;
    rpc_call *call;
    void *stream;
    load_result result;
    bool has_usage;
} grpc_stream;

static void on_message(void *context, rpc_call *call, const ProtobufCMessage *message) {
    (void)call;
    grpc_stream *self = context;
    const Baton__V1__GenerateResponse *response = (const Baton__V1__GenerateResponse *)message;
    self->result.output_tokens += (uint32_t)response->n_token_ids;
    if (response->n_token_ids) self->sink->tokens(self->stream, (uint32_t)response->n_token_ids);
    self->has_usage = response->usage != NULL;
    if (response->usage) self->result.cached_tokens = response->usage->cached_tokens;
}

static void on_closed(void *context, rpc_call *call, status code, const char *reason) {
    (void)call;
    grpc_stream *self = context;
    bool is_cut_off = code == STATUS_OK && !self->has_usage;
    self->result.code = is_cut_off ? STATUS_DATA_LOSS : code;
    self->result.message = is_cut_off ? "the stream ended without its usage" : reason;
    self->sink->ended(self->stream, &self->result);
    free(self);
}

static void send_request(load_target *target, const load_request *request, void *stream, void **handle) {
    static const rpc_handlers handlers = {.message = on_message, .closed = on_closed};
    grpc_target *self = (grpc_target *)target;
    Baton__V1__GenerateRequest message = BATON__V1__GENERATE_REQUEST__INIT;
    message.token_ids = (int32_t *)request->prompt;
    message.n_token_ids = request->input_tokens;
    message.optional_max_tokens_case = BATON__V1__GENERATE_REQUEST__OPTIONAL_MAX_TOKENS_MAX_TOKENS;
    message.max_tokens = request->output_tokens;
    message.optional_temperature_case = BATON__V1__GENERATE_REQUEST__OPTIONAL_TEMPERATURE_TEMPERATURE;
    message.temperature = request->temperature;
    message.ignore_eos = true;
    rpc_request call = {
        .service = &baton__v1__inference__descriptor,
        .method = "Generate",
        .request = &message.base,
        .timeout_ms = self->timeout_ms,
    };
    grpc_stream *state = NEW(grpc_stream);
    *state = (grpc_stream){.sink = target->sink, .stream = stream};
    *handle = state;
    state->call =
        rpc_start(self->channels.items[self->sent++ % self->channels.count], &call, &handlers, state);
}

static void cancel(void *call) {
    grpc_stream *self = call;
    rpc_cancel(self->call);
    free(self);
}

static void destroy(load_target *target) {
    grpc_target *self = (grpc_target *)target;
    for (size_t i = 0; i < self->channels.count; i++) rpc_channel_destroy(self->channels.items[i]);
    rpc_runtime_destroy(self->runtime);
    free((void *)self->channels.items);
    free(self);
}

status grpc_target_create(struct event_base *loop, const target_options *options, load_target **out) {
    grpc_target *self = NEW(grpc_target);
    self->base = (load_target){.send = send_request, .cancel = cancel, .destroy = destroy};
    self->runtime = rpc_runtime_create(loop);
    self->timeout_ms = (int64_t)(options->timeout_s * 1000);
    while (self->channels.count < options->connections) {
        rpc_channel *channel;
        status code = rpc_channel_create_for_client(self->runtime, options->client.router,
                                                    &options->client.credentials, &channel);
        if (code != STATUS_OK) {
            destroy(&self->base);
            return code;
        }
        VECTOR_PUSH(&self->channels, channel);
    }
    *out = &self->base;
    return STATUS_OK;
}
