// A server under load: Baton over gRPC, or any server of OpenAI's completions API. It runs on one event loop.
#pragma once

#include <event2/event.h>
#include <stdint.h>

#include "cli/client.h"

// Every request ignores EOS, so it should get exactly `output_tokens`.
typedef struct {
    const int32_t *prompt;  // [input_tokens]; lasts only while `send` runs
    uint32_t input_tokens, output_tokens;
    float temperature;
} load_request;

typedef struct {
    status code;
    const char *message;  // the cause, unless `code` is STATUS_OK
    uint32_t output_tokens, cached_tokens;
} load_result;

typedef struct {
    void (*tokens)(void *stream, uint32_t count);
    // Once, unless the request is cancelled. A stream that ends without its last message has failed.
    void (*ended)(void *stream, const load_result *result);
} load_sink;

typedef struct load_target {
    // Sets `call` before any callback runs. It lasts until the request ends or is cancelled.
    void (*send)(struct load_target *self, const load_request *request, void *stream, void **call);
    // Not from a callback of the sink, which hears no more of the request.
    void (*cancel)(void *call);
    // Outside the loop, once every request has ended or been cancelled.
    void (*destroy)(struct load_target *self);
    const load_sink *sink;  // set it before the first request
} load_target;

typedef struct {
    client_options client;
    uint32_t connections;          // for gRPC; over HTTP each stream has its own
    const char *url, *model_name;  // for HTTP; the name may be NULL
    double timeout_s;
} target_options;

status grpc_target_create(struct event_base *loop, const target_options *options, load_target **out);
status http_target_create(struct event_base *loop, const target_options *options, load_target **out);
