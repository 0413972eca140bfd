#include "router/api/http_exchange.h"

#include <event2/bufferevent.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/numbers.h"
#include "router/api/fields.h"

#define JSON_TYPE "application/json"

enum { PIPELINED_LIMIT_BYTES = 64 << 10, HTTP_UNAUTHORIZED = 401, HTTP_TOO_MANY_REQUESTS = 429 };

static const struct timeval idle_timeout = {.tv_sec = HTTP_IDLE_TIMEOUT_S};

static struct bufferevent *socket_of(const http_exchange *self) {
    return evhttp_connection_get_bufferevent(evhttp_request_get_connection(self->request));
}

static void exchange_free(http_exchange *self) {
    if (self->call) call_close(self->call);
    self->shared->open_count--;
    free(self);
}

static void on_connection_closed(void *context) {
    http_exchange *self = context;
    // libevent leaves a request that has no whole reply yet to its handler.
    if (!evhttp_request_get_connection(self->request)) evhttp_request_free(self->request);
    exchange_free(self);
}

static void on_reply_sent(struct evhttp_request *request, void *context) {
    (void)request;
    http_gate_reopen(((http_exchange *)context)->gate);
    bufferevent_setwatermark(socket_of(context), EV_READ, 0, 0);
    bufferevent_set_timeouts(socket_of(context), &idle_timeout, &idle_timeout);
    exchange_free(context);
}

// libevent stops reading while a request is handled, and so would miss a client that leaves before the first
// token. Read on, with no read callback: a pipelined request then waits in the buffer for its turn.
static void watch_for_disconnect(const http_exchange *self) {
    struct bufferevent *socket = socket_of(self);
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    void *connection;
    bufferevent_getcb(socket, NULL, &on_written, &on_event, &connection);
    bufferevent_setcb(socket, NULL, on_written, on_event, connection);
    bufferevent_setwatermark(socket, EV_READ, 0, PIPELINED_LIMIT_BYTES);
    bufferevent_set_timeouts(socket, NULL, &idle_timeout);
    bufferevent_enable(socket, EV_READ);
}

const char *http_header(const http_exchange *self, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(self->request), name);
}

void http_add_header(http_exchange *self, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(self->request), name, value);
}

http_exchange *http_exchange_open(http_shared *shared, struct evhttp_request *request) {
    http_exchange *self = NEW(http_exchange);
    *self = (http_exchange){.shared = shared, .request = request};
    shared->open_count++;
    self->ids = ids_from_headers(http_header(self, "X-Request-Id"), http_header(self, "traceparent"));
    http_add_header(self, "X-Request-Id", self->ids.request);
    evhttp_request_set_on_complete_cb(request, on_reply_sent, self);
    self->gate = http_gate_hold(&shared->gates, request, on_connection_closed, self);
    return self;
}

static void free_body(const void *bytes, size_t length, void *context) {
    (void)length, (void)context;
    free((void *)bytes);
}

void http_reply(http_exchange *self, int http_status, const char *content_type, buffer *body) {
    http_add_header(self, "Content-Type", content_type);
    if (self->shared->service->draining) http_add_header(self, "Connection", "close");
    if (evhttp_request_get_command(self->request) == EVHTTP_REQ_HEAD || body->length == 0)
        buffer_free(body);
    else
        evbuffer_add_reference(evhttp_request_get_output_buffer(self->request), body->bytes, body->length,
                               free_body, NULL);
    *body = (buffer){};
    evhttp_send_reply(self->request, http_status,
                      http_status == HTTP_TOO_MANY_REQUESTS ? "Too Many Requests" : NULL, NULL);
}

void http_reply_json(http_exchange *self, buffer *body) { http_reply(self, HTTP_OK, JSON_TYPE, body); }

void http_reply_error(http_exchange *self, openai_error error) {
    if (error.http_status == HTTP_TOO_MANY_REQUESTS || error.http_status == HTTP_SERVUNAVAIL) {
        char seconds[16];
        snprintf(seconds, sizeof seconds, "%u",
                 DIVIDE_UP(router_retry_after_ms(self->shared->service->core), 1000));
        http_add_header(self, "Retry-After", seconds);
    }
    if (error.http_status == HTTP_UNAUTHORIZED) http_add_header(self, "WWW-Authenticate", "Bearer");
    buffer body = {};
    openai_write_error(&error, &body);
    http_reply(self, error.http_status, JSON_TYPE, &body);
}

// The status line waits for the first piece, so that a request which fails before it gets a true status.
static void start_stream(http_exchange *self) {
    self->is_streaming = true;
    http_add_header(self, "Content-Type", "text/event-stream; charset=utf-8");
    http_add_header(self, "Cache-Control", "no-cache");
    http_add_header(self, "X-Accel-Buffering", "no");
    // HTTP/1.0 has no chunks, so its stream has to end with the connection.
    const char *connection = http_header(self, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(self->request), "Connection");
    evhttp_send_reply_start(self->request, HTTP_OK, NULL);
    self->may_write_directly =
        evhttp_find_header(evhttp_request_get_output_headers(self->request), "Transfer-Encoding") &&
        !security_has_tls(self->shared->service->security);
}

static void on_drained(struct evhttp_connection *connection, void *context) {
    (void)connection;
    http_exchange *self = context;
    self->awaits_drain = false;
    if (self->is_ending)
        evhttp_send_reply_end(self->request);
    else
        call_drained(self->call);
}

static size_t unsent_bytes(const http_exchange *self) {
    return evbuffer_get_length(bufferevent_get_output(socket_of(self)));
}

// Sends the events as one chunk in one system call, where libevent makes three and a turn of the loop. False
// if the socket took nothing.
static bool write_directly(const http_exchange *self, const buffer *events) {
    char size[24];
    struct iovec parts[] = {{size, (size_t)snprintf(size, sizeof size, "%zx\r\n", events->length)},
                            {events->bytes, events->length},
                            {"\r\n", 2}};
    ssize_t sent = sendmsg(bufferevent_getfd(socket_of(self)),
                           &(struct msghdr){.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)}, 0);
    if (sent <= 0) return false;
    for (size_t i = 0, skipped = (size_t)sent; i < COUNT_OF(parts); i++) {
        size_t taken = MIN(skipped, parts[i].iov_len);
        skipped -= taken;
        if (taken < parts[i].iov_len)
            bufferevent_write(socket_of(self), (const char *)parts[i].iov_base + taken,
                              parts[i].iov_len - taken);
    }
    return true;
}

// The first chunk queues behind the headers, so libevent always learns of `on_drained`.
static void send_events(http_exchange *self) {
    http_shared *shared = self->shared;
    if (!self->may_write_directly || unsent_bytes(self) > 0 || !write_directly(self, &shared->events)) {
        evbuffer_add(shared->chunk, shared->events.bytes, shared->events.length);
        evhttp_send_reply_chunk_with_cb(self->request, shared->chunk, on_drained, self);
        self->awaits_drain = true;
    }
    buffer_truncate(&shared->events, 0);
}

static size_t on_piece(void *context, const answer_piece *piece, const answer_usage *usage) {
    http_exchange *self = context;
    if (!self->is_streaming) start_stream(self);
    openai_write_events(self->call, piece, usage, &self->shared->events);
    send_events(self);
    return unsent_bytes(self);
}

static void on_finished(void *context, status code, const char *message) {
    http_exchange *self = context;
    openai_error error = openai_error_from_status(code, message);
    error.param = self->call->faulty_field;
    if (self->is_streaming) {
        if (code != STATUS_OK) {
            openai_write_error_event(&error, &self->shared->events);
            send_events(self);
        }
        // Over TLS, libevent reports a write late, and would take that report for the end's and drop the end.
        self->is_ending = self->awaits_drain && !self->may_write_directly;
        if (!self->is_ending) evhttp_send_reply_end(self->request);
    } else if (code == STATUS_OK) {
        http_reply_json(self, &self->call->reply);
    } else {
        http_reply_error(self, error);
    }
}

static status decode_body(api_endpoint endpoint, const char *body, size_t length, json_t **fields) {
    (void)endpoint;
    size_t mark = strlen(BYTE_ORDER_MARK);
    bool has_mark = length >= mark && memcmp(body, BYTE_ORDER_MARK, mark) == 0;
    return field_parse("the body", has_mark ? body + mark : body, has_mark ? length - mark : length, fields);
}

void http_run_call(http_exchange *self, api_endpoint endpoint) {
    static const call_front_end front_end = {decode_body, openai_write_reply, on_piece, on_finished};
    call_options options = {.endpoint = endpoint,
                            .caller = self->caller,
                            .ids = self->ids,
                            .front_end = &front_end,
                            .context = self};
    status code = call_open(self->shared->service, &options, evhttp_request_get_input_buffer(self->request),
                            &self->call);
    if (code == STATUS_OK)
        watch_for_disconnect(self);
    else
        http_reply_error(self, openai_error_from_status(code, status_message()));
}
