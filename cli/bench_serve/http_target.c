#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <jansson.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <string.h>

#include "cli/bench_serve/target.h"
#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/text/json_fields.h"

#define EVENT_PREFIX "data:"

enum { ERROR_BODY_BYTES = 300 };

typedef struct {
    load_target base;
    struct event_base *loop;
    char *host, *host_header, *path;
    char *authorization;  // or NULL
    uint16_t port;
    const char *model_name;
    struct timeval timeout;
    VECTOR(struct evhttp_connection *) idle;
} http_target;

typedef struct {
    http_target *target;
    struct evhttp_connection *connection;
    void *stream;
    struct evbuffer *unread;
    buffer error;
    load_result result;
    bool is_done;
} http_stream;

static void free_stream(http_stream *self) {
    evbuffer_free(self->unread);
    buffer_free(&self->error);
    free(self);
}

static void read_event(http_stream *self, const char *data) {
    if (strcmp(data, "[DONE]") == 0) {
        self->is_done = true;
        return;
    }
    json_t *event = json_loads(data, JSON_ALLOW_NUL, NULL);
    if (!event || json_object_get(event, "error"))
        buffer_format(&self->error, "%.*s", ERROR_BODY_BYTES, data);
    const json_t *usage = json_object_get(event, "usage"),
                 *choice = json_array_get(json_object_get(event, "choices"), 0);
    const json_t *ids = json_object_get(choice, "token_ids");
    // A server that sends no ids is taken to send one token an event, until its usage gives the true count.
    uint32_t count = json_is_array(ids) ? (uint32_t)json_array_size(ids) : choice != NULL;
    if (count) self->target->base.sink->tokens(self->stream, count);
    self->result.output_tokens += count;
    if (json_is_object(usage)) {
        self->result.output_tokens = (uint32_t)field_number(usage, "completion_tokens");
        self->result.cached_tokens =
            (uint32_t)field_number(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    }
    json_decref(event);
}

static void on_chunk(struct evhttp_request *request, void *context) {
    http_stream *self = context;
    evbuffer_add_buffer(self->unread, evhttp_request_get_input_buffer(request));
    if (evhttp_request_get_response_code(request) != HTTP_OK) return;
    for (char *line; (line = evbuffer_readln(self->unread, NULL, EVBUFFER_EOL_CRLF)); free(line)) {
        if (strncmp(line, EVENT_PREFIX, strlen(EVENT_PREFIX)) != 0) continue;
        const char *data = line + strlen(EVENT_PREFIX);
        read_event(self, data + (*data == ' '));
    }
}

static void on_response_end(struct evhttp_request *request, void *context) {
    http_stream *self = context;
    int http_status = request ? evhttp_request_get_response_code(request) : 0;
    if (http_status == 0) {
        buffer_format(&self->error, "the connection to %s failed or timed out", self->target->host_header);
    } else if (http_status != HTTP_OK) {
        char body[ERROR_BODY_BYTES + 1] = "";
        evbuffer_remove(self->unread, body, ERROR_BODY_BYTES);
        buffer_format(&self->error, "HTTP %d: %s", http_status, body);
    } else if (!self->is_done && !self->error.length) {
        buffer_append_text(&self->error, "the stream ended without [DONE]");
    }
    self->result.code = self->error.length ? STATUS_UNKNOWN : STATUS_OK;
    self->result.message = self->error.bytes;
    VECTOR_PUSH(&self->target->idle, self->connection);
    self->target->base.sink->ended(self->stream, &self->result);
    free_stream(self);
}

static int append_to_body(const char *bytes, size_t length, void *body) {
    return evbuffer_add(body, bytes, length);
}

static void write_body(const http_target *self, const load_request *request, struct evbuffer *body) {
    json_t *prompt = json_array();
    for (uint32_t i = 0; i < request->input_tokens; i++)
        json_array_append_new(prompt, json_integer(request->prompt[i]));
    json_t *fields =
        json_pack("{ss* so si sf sb sb s{sb}}", "model", self->model_name, "prompt", prompt, "max_tokens",
                  (int)request->output_tokens, "temperature", (double)request->temperature, "ignore_eos",
                  true, "stream", true, "stream_options", "include_usage", true);
    json_dump_callback(fields, append_to_body, body, JSON_COMPACT);
    json_decref(fields);
}

static struct evhttp_connection *take_connection(http_target *self) {
    if (self->idle.count) return self->idle.items[--self->idle.count];
    struct evhttp_connection *connection =
        evhttp_connection_base_new(self->loop, NULL, self->host, self->port);
    evhttp_connection_set_timeout_tv(connection, &self->timeout);
    return connection;
}

static void send_request(load_target *target, const load_request *request, void *stream, void **call) {
    http_target *self = (http_target *)target;
    http_stream *state = NEW(http_stream);
    *state = (http_stream){
        .target = self, .connection = take_connection(self), .stream = stream, .unread = evbuffer_new()};
    *call = state;
    struct evhttp_request *post = evhttp_request_new(on_response_end, state);
    evhttp_request_set_chunked_cb(post, on_chunk);
    evhttp_add_header(evhttp_request_get_output_headers(post), "Host", self->host_header);
    evhttp_add_header(evhttp_request_get_output_headers(post), "Content-Type", "application/json");
    if (self->authorization)
        evhttp_add_header(evhttp_request_get_output_headers(post), "Authorization", self->authorization);
    write_body(self, request, evhttp_request_get_output_buffer(post));
    struct evhttp_connection *connection = state->connection;  // a failure to connect may free `state`
    if (evhttp_make_request(connection, post, EVHTTP_REQ_POST, self->path) != 0) on_response_end(NULL, state);
    // libevent writes 16 KiB at a time, and the rest of a longer prompt would wait 40 ms for a delayed ACK.
    setsockopt(bufferevent_getfd(evhttp_connection_get_bufferevent(connection)), IPPROTO_TCP, TCP_NODELAY,
               &(int){1}, sizeof(int));
}

// HTTP/1.1 has no way to end a response but to hang up.
static void cancel(void *call) {
    http_stream *self = call;
    evhttp_connection_free(self->connection);
    free_stream(self);
}

static void destroy(load_target *target) {
    http_target *self = (http_target *)target;
    for (size_t i = 0; i < self->idle.count; i++) evhttp_connection_free(self->idle.items[i]);
    free((void *)self->idle.items);
    free(self->host);
    free(self->host_header);
    free(self->path);
    free(self->authorization);
    free(self);
}

// The base URL may end in /v1 or leave it out.
static char *completions_path(const char *base) {
    size_t length = strlen(base);
    length -= length && base[length - 1] == '/';
    if (length >= 3 && strncmp(base + length - 3, "/v1", 3) == 0) length -= 3;
    return string_format("%.*s/v1/completions", (int)length, base);
}

status http_target_create(struct event_base *loop, const target_options *options, load_target **out) {
    const char *url = options->url;
    struct evhttp_uri *uri = evhttp_uri_parse(url);
    const char *scheme = uri ? evhttp_uri_get_scheme(uri) : NULL,
               *host = uri ? evhttp_uri_get_host(uri) : NULL;
    if (!scheme || strcmp(scheme, "http") != 0 || !host) {
        if (uri) evhttp_uri_free(uri);
        return fail(STATUS_INVALID_ARGUMENT, "--url must look like http://HOST:PORT, not '%s'", url);
    }
    signal(SIGPIPE, SIG_IGN);
    uint16_t port = evhttp_uri_get_port(uri) > 0 ? (uint16_t)evhttp_uri_get_port(uri) : 80;
    http_target *self = NEW(http_target);
    *self = (http_target){
        .base = {.send = send_request, .cancel = cancel, .destroy = destroy},
        .loop = loop,
        .host = *host == '[' ? memory_copy(host + 1, strlen(host) - 2) : string_copy(host),
        .host_header = string_format("%s:%u", host, port),
        .path = completions_path(evhttp_uri_get_path(uri)),
        .port = port,
        .model_name = options->model_name,
        .timeout = {.tv_sec = (time_t)MAX(options->timeout_s, 1)},
    };
    evhttp_uri_free(uri);
    status code = client_credentials_authorization(&options->client.credentials, &self->authorization);
    if (code == STATUS_OK)
        *out = &self->base;
    else
        destroy(&self->base);
    return code;
}
