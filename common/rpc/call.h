// Inside common/rpc: the state of one call, on either side. gRPC allows one send and one receive at a time.
#pragma once

#include "common/base/memory.h"
#include "common/rpc/runtime.h"
#include "common/rpc/server.h"

typedef struct queued_message {
    grpc_slice bytes;
    STAILQ_ENTRY(queued_message) link;
} queued_message;

typedef struct {
    grpc_metadata entries[RPC_METADATA_LIMIT];
    size_t count;
} metadata_list;

struct rpc_call {
    rpc_runtime *runtime;
    rpc_server *server;  // NULL on a client
    grpc_call *handle;
    LIST_ENTRY(rpc_call) link;
    uint32_t operations;  // the call is freed when there are none and nobody owns it
    bool owned;           // until its owner ends it, or is told that it has closed
    const rpc_handlers *handlers;
    void *context;

    completion on_sent;
    STAILQ_HEAD(, queued_message) unsent;
    size_t unsent_bytes, sending_bytes;
    grpc_byte_buffer *sending;
    metadata_list headers, trailers;
    uint32_t header_flags;
    bool send_active, headers_sent, output_ending, output_ended;

    completion on_received;
    const ProtobufCMessageDescriptor *input_type;
    grpc_byte_buffer *received;
    grpc_metadata_array peer_headers, peer_trailers;
    VECTOR(char *) found_metadata;  // what rpc_metadata_find() has returned
    bool paused, holding, input_ended;

    completion on_closed;
    bool closed;
    int cancelled;  // as gRPC reports it to a server
    grpc_status_code code;
    grpc_slice reason;

    // On a client.
    audience role;
    char *address;

    // On a server. `method` is set until the first message has been given to it.
    const rpc_method *method;
    void *service_context;
    int64_t deadline_us;
    caller caller;
};

rpc_call *call_create(rpc_runtime *runtime, rpc_server *server, grpc_call *handle);
// Starts to receive, and to watch for the call's end.
void call_begin(rpc_call *self);
// Queues a message without starting to send it, so that what follows can share its write.
void call_queue(rpc_call *self, const ProtobufCMessage *message);
// Sends what is queued, then the end of the output.
void call_end_output(rpc_call *self);
void metadata_add(metadata_list *list, const char *key, const char *value);
// Takes a client's `reason`, and returns it for the caller to free: in plain words, if its connection failed.
char *client_explain(const rpc_call *call, char *reason);
// Cancels the calls of `server`, or every call if that is NULL, with no callback.
void calls_cancel(rpc_runtime *runtime, const rpc_server *server);
