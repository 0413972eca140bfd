#include "common/rpc/client.h"

#include <event2/event.h>
#include <string.h>

#include "common/base/address.h"
#include "common/base/numbers.h"
#include "common/rpc/call.h"
#include "common/security/grpc_credentials.h"

enum {
    FIRST_RETRY_MS = 50,
    LONGEST_RETRY_MS = 400,  // gRPC adds up to a fifth at random
    CONNECT_TIMEOUT_MS = 4000,
    PING_INTERVAL_MS = 1000,
    PING_TIMEOUT_MS = 3000,
    LONGEST_TIMEOUT_MS = INT32_MAX,
};

struct rpc_channel {
    rpc_runtime *runtime;
    grpc_channel *handle;
    audience role;
    char *address;
    char *authorization;  // NULL for none
};

// Takes `credentials`.
static rpc_channel *create_channel(rpc_runtime *runtime, const char *address,
                                   grpc_channel_credentials *credentials, audience role) {
    enum { CLUSTER_ARGUMENTS = 6 };
    grpc_arg arguments[] = {
        INTEGER_ARGUMENT(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        INTEGER_ARGUMENT(GRPC_ARG_ENABLE_RETRIES, 0),
        INTEGER_ARGUMENT(GRPC_ARG_ENABLE_CHANNELZ, 0),
        FIXED_WINDOW_ARGUMENT,
        INTEGER_ARGUMENT(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        INTEGER_ARGUMENT(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        INTEGER_ARGUMENT(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1),
        INTEGER_ARGUMENT(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, FIRST_RETRY_MS),
        INTEGER_ARGUMENT(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, LONGEST_RETRY_MS),
        INTEGER_ARGUMENT(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, LONGEST_RETRY_MS),
        INTEGER_ARGUMENT(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, CONNECT_TIMEOUT_MS),
        // The rest are for the cluster alone.
        INTEGER_ARGUMENT(GRPC_ARG_KEEPALIVE_TIME_MS, PING_INTERVAL_MS),
        INTEGER_ARGUMENT(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, PING_TIMEOUT_MS),
        INTEGER_ARGUMENT(PING_TIMEOUT_ARGUMENT, PING_TIMEOUT_MS),
        INTEGER_ARGUMENT(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        INTEGER_ARGUMENT(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        {GRPC_ARG_STRING, GRPC_SSL_TARGET_NAME_OVERRIDE_ARG, {.string = CLUSTER_HOST_NAME}},
    };
    size_t count = COUNT_OF(arguments) - (role == AUDIENCE_CLUSTER ? 0 : CLUSTER_ARGUMENTS);
    char *target = string_format("dns:///%s", address);
    rpc_channel *self = NEW(rpc_channel);
    self->runtime = runtime;
    self->role = role;
    self->address = string_copy(address);
    self->handle = grpc_channel_create(target, credentials, &(grpc_channel_args){count, arguments});
    grpc_channel_credentials_release(credentials);
    free(target);
    return self;
}

rpc_channel *rpc_channel_create(rpc_runtime *runtime, const char *address, security *credentials) {
    return create_channel(runtime, address, security_channel_credentials(credentials), AUDIENCE_CLUSTER);
}

status rpc_channel_create_for_client(rpc_runtime *runtime, const char *address,
                                     const client_credentials *credentials, rpc_channel **out) {
    static const client_credentials defaults;
    if (!credentials) credentials = &defaults;
    network_address parsed;
    char *authorization;
    grpc_channel_credentials *transport;
    TRY(address_parse(address, &parsed));
    TRY(client_credentials_authorization(credentials, &authorization));
    status result = client_credentials_transport(credentials, &transport);
    if (result != STATUS_OK) {
        free(authorization);
        return result;
    }
    *out = create_channel(runtime, address, transport, AUDIENCE_CLIENTS);
    (*out)->authorization = authorization;
    return STATUS_OK;
}

void rpc_channel_destroy(rpc_channel *self) {
    grpc_channel_destroy(self->handle);
    free(self->address);
    free(self->authorization);
    free(self);
}

char *client_explain(const rpc_call *call, char *reason) {
    static const char failure[] = "failed to connect to all addresses";
    static const struct {
        const char *symptom, *for_client, *for_cluster;
    } causes[] = {
        {"Connection refused", "nothing is listening there", "nothing is listening there"},
        {"wrong version number", "it does not speak TLS; leave out --tls",
         "it has no cluster secret; give every router and worker the same one"},
        {"certificate verify failed", "its certificate is not trusted; name its issuer with --tls-ca-file",
         "it has another cluster secret; give every router and worker the same one"},
        {"Socket closed", "it closed the connection; if it speaks TLS, say --tls",
         "it closed the connection, as a worker does if it does not trust this router's cluster secret"},
        {"http1.x server", "it speaks HTTP; name the router's --grpc address",
         "it speaks HTTP; name the worker's --listen address"},
        {"is not in peer certificate", "its certificate is for another host; use a name that it lists",
         "its certificate is not a worker's"},
        {"timed out", "it does not answer", "it does not answer"},
    };
    if (call->role == AUDIENCE_CLIENTS && strcmp(reason, "Socket closed") == 0) {
        free(reason);
        return string_format("the connection to %s was lost", call->address);
    }
    if (strncmp(reason, failure, strlen(failure)) != 0) return reason;
    const char *cause = reason;
    for (size_t i = 0; i < COUNT_OF(causes); i++)
        if (strstr(reason, causes[i].symptom))
            cause = call->role == AUDIENCE_CLUSTER ? causes[i].for_cluster : causes[i].for_client;
    char *plain = string_format("cannot connect to %s: %s", call->address, cause);
    free(reason);
    return plain;
}

static grpc_call *create_call_handle(rpc_channel *channel, const rpc_request *request) {
    gpr_timespec deadline = gpr_inf_future(GPR_CLOCK_MONOTONIC);
    if (request->timeout_ms)
        deadline =
            gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                         gpr_time_from_millis(MIN(request->timeout_ms, LONGEST_TIMEOUT_MS), GPR_TIMESPAN));
    char *text = string_format("/%s/%s", request->service->name, request->method);
    grpc_slice path = grpc_slice_new(text, strlen(text), free);
    grpc_call *handle = grpc_channel_create_call(channel->handle, NULL, GRPC_PROPAGATE_DEFAULTS,
                                                 channel->runtime->queue, path, NULL, deadline, NULL);
    grpc_slice_unref(path);
    return handle;
}

rpc_call *rpc_start(rpc_channel *channel, const rpc_request *request, const rpc_handlers *handlers,
                    void *context) {
    const ProtobufCMethodDescriptor *method =
        protobuf_c_service_descriptor_get_method_by_name(request->service, request->method);
    ASSERT(method && method->input == request->request->descriptor);
    rpc_call *call = call_create(channel->runtime, NULL, create_call_handle(channel, request));
    rpc_watch(call, handlers, context);
    call->role = channel->role;
    call->address = string_copy(channel->address);
    call->input_type = method->output;
    call->header_flags = request->wait_for_ready ? GRPC_INITIAL_METADATA_WAIT_FOR_READY : 0;
    if (channel->authorization) metadata_add(&call->headers, "authorization", channel->authorization);
    for (size_t i = 0; i < request->metadata_count; i++)
        metadata_add(&call->headers, request->metadata[i].key, request->metadata[i].value);
    call->output_ending = !request->keep_sending;
    rpc_send(call, request->request);
    call_begin(call);
    return call;
}

void rpc_end_input(rpc_call *call) { call_end_output(call); }

typedef struct {
    struct event_base *loop;
    status (*receive)(void *context, const ProtobufCMessage *response);
    void *context;
    status result;
} waiting_call;

static void pass_response(void *context, rpc_call *call, const ProtobufCMessage *response) {
    waiting_call *self = context;
    self->result = self->receive(self->context, response);
    if (self->result == STATUS_OK) return;
    rpc_cancel(call);
    event_base_loopbreak(self->loop);
}

static void end_waiting(void *context, rpc_call *call, status code, const char *reason) {
    (void)call;
    waiting_call *self = context;
    if (code != STATUS_OK) self->result = fail(code, "%s", reason);
    event_base_loopbreak(self->loop);
}

status rpc_call_and_wait(const char *address, const client_credentials *credentials,
                         const rpc_request *request,
                         status (*receive)(void *context, const ProtobufCMessage *response), void *context) {
    static const rpc_handlers handlers = {.message = pass_response, .closed = end_waiting};
    waiting_call self = {.loop = event_base_new(), .receive = receive, .context = context};
    rpc_runtime *runtime = rpc_runtime_create(self.loop);
    rpc_channel *channel;
    self.result = rpc_channel_create_for_client(runtime, address, credentials, &channel);
    if (self.result == STATUS_OK) {
        rpc_start(channel, request, &handlers, &self);
        event_base_dispatch(self.loop);
        rpc_channel_destroy(channel);
    }
    rpc_runtime_destroy(runtime);
    event_base_free(self.loop);
    return self.result;
}
