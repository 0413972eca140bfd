#include "router/api/http.h"

#include <errno.h>
#include <event2/listener.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <time.h>

#include "common/base/log.h"
#include "common/base/numbers.h"
#include "common/metrics/metrics.h"
#include "router/api/http_exchange.h"
#include "router/core/snapshot.h"
#include "router/page/page.h"

#define MODEL_PATH "/v1/models/"

enum { ACCEPT_PAUSE_US = 250 * 1000, HTTP_UNSUPPORTED_MEDIA_TYPE = 415 };

struct http_front_end {
    http_shared shared;
    struct evhttp *server;
    bool is_loopback;
    int64_t started_s;
};

typedef struct {
    const char *path;
    // A GET has a function of its own. A POST has none, and makes a call to `endpoint`.
    void (*get)(const http_front_end *self, http_exchange *exchange);
    api_endpoint endpoint;
    enum { FOR_TENANTS, FOR_ADMINS, FOR_ANYONE } access;
} http_route;

static const char *path_of(const http_exchange *exchange) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange->request));
    return path ? path : "";
}

static void reply_failure(http_exchange *exchange, status code) {
    http_reply_error(exchange, openai_error_from_status(code, status_message()));
}

static void get_health(const http_front_end *self, http_exchange *exchange) {
    const api_service *service = self->shared.service;
    if (!service_is_healthy(service)) {
        const char *cause = service->draining ? "this router is shutting down"
                                              : "no pair of prefill and decode workers is ready";
        http_reply_error(exchange, openai_error_from_status(STATUS_UNAVAILABLE, cause));
        return;
    }
    buffer body = {};
    buffer_append_text(&body, "{\"status\":\"ok\"}");
    http_reply_json(exchange, &body);
}

static void get_status(const http_front_end *self, http_exchange *exchange) {
    buffer body = {};
    service_write_status(self->shared.service, &body);
    http_reply_json(exchange, &body);
}

// For the live page, which reads only counters and histograms. Gauges are set by scrapes of --metrics.
static void get_metrics(const http_front_end *self, http_exchange *exchange) {
    (void)self;
    buffer body = {};
    metrics_render(METRICS_OF_ROUTER, &body);
    http_reply(exchange, HTTP_OK, "text/plain; charset=utf-8", &body);
}

static void get_page(const http_front_end *self, http_exchange *exchange) {
    (void)self;
    const page_file *file = page_find(path_of(exchange));
    buffer body = {};
    buffer_append_text(&body, file->text);
    http_add_header(exchange, "Content-Security-Policy", PAGE_SECURITY_POLICY);
    http_reply(exchange, HTTP_OK, file->content_type, &body);
}

static void get_models(const http_front_end *self, http_exchange *exchange) {
    served_model served = service_model(self->shared.service);
    buffer body = {};
    buffer_append_text(&body, "{\"object\":\"list\",\"data\":[");
    openai_write_model(&served, self->started_s, &body);
    buffer_append_text(&body, "]}");
    http_reply_json(exchange, &body);
}

static void get_model(const http_front_end *self, http_exchange *exchange) {
    served_model served = service_model(self->shared.service);
    char *name = evhttp_uridecode(path_of(exchange) + strlen(MODEL_PATH), 0, NULL);
    status code = request_check_model(&served, name);
    free(name);
    if (code != STATUS_OK) {
        reply_failure(exchange, code);
        return;
    }
    buffer body = {};
    openai_write_model(&served, self->started_s, &body);
    http_reply_json(exchange, &body);
}

static const http_route routes[] = {
    {"/v1/chat/completions", .endpoint = ENDPOINT_CHAT},
    {"/v1/completions", .endpoint = ENDPOINT_COMPLETIONS},
    {"/tokenize", .endpoint = ENDPOINT_TOKENIZE},
    {"/detokenize", .endpoint = ENDPOINT_DETOKENIZE},
    {"/v1/models", .get = get_models},
    {MODEL_PATH, .get = get_model},
    {"/health", .get = get_health, .access = FOR_ANYONE},
    {"/status", .get = get_status, .access = FOR_ADMINS},
    {"/status/metrics", .get = get_metrics, .access = FOR_ADMINS},
    {"/", .get = get_page, .access = FOR_ADMINS},
};

static const http_route *find_route(const char *path) {
    if (strncmp(path, MODEL_PATH, strlen(MODEL_PATH)) == 0) path = MODEL_PATH;
    if (page_find(path)) path = "/";
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(path, routes[i].path) == 0) return &routes[i];
    return NULL;
}

// For a path that has no route.
static const char *advice_for(const char *path) {
    if (strcmp(path, "/metrics") == 0 || strcmp(path, "/healthz") == 0 || strcmp(path, "/readyz") == 0)
        return "it is on the port that --metrics opens";
    if (strncmp(path, "/v1", strlen("/v1")) == 0)
        return "of OpenAI's API, Baton has /v1/chat/completions, /v1/completions and /v1/models";
    return "OpenAI clients need a base URL that ends in /v1";
}

static bool names_loopback(const char *host) {
    bool has_port = strchr(host, ':') && host[strlen(host) - 1] != ']';
    char *text = string_format("%s%s", host, has_port ? "" : ":80");
    network_address address;
    bool is_loopback = address_parse(text, &address) == STATUS_OK && address_is_loopback(&address);
    free(text);
    return is_loopback;
}

static bool is_json_type(const char *type) {
    static const char json[] = "application/json";
    return type && strcspn(type, "; \t") == strlen(json) && strncasecmp(type, json, strlen(json)) == 0;
}

// Any web page can make a browser post a form to loopback, or point its own name there. Where no key stops
// that, the Host header and the content type do.
static status check_caller(const http_front_end *self, http_exchange *exchange, const http_route *route) {
    const security *rules = self->shared.service->security;
    const char *host = http_header(exchange, "Host");
    if (!security_has_keys(rules) && self->is_loopback && host && !names_loopback(host))
        return fail(STATUS_PERMISSION_DENIED, "the Host header must be localhost or a loopback address");
    if (route->access == FOR_ANYONE) return STATUS_OK;
    const char *authorization = http_header(exchange, "Authorization");
    if (route->access == FOR_TENANTS) return security_authenticate(rules, authorization, &exchange->caller);
    status code = security_authenticate_browser(rules, authorization, &exchange->caller);
    if (code != STATUS_OK) http_add_header(exchange, "WWW-Authenticate", "Basic realm=\"Baton\"");
    TRY(code);
    return caller_require_admin(&exchange->caller);
}

// Whether the request may go on. If not, it has been answered.
static bool admit(const http_front_end *self, http_exchange *exchange, const http_route *route) {
    status code = check_caller(self, exchange, route);
    bool has_good_type = route->get || security_has_keys(self->shared.service->security) ||
                         is_json_type(http_header(exchange, "Content-Type"));
    if (code != STATUS_OK)
        reply_failure(exchange, code);
    else if (!has_good_type)
        http_reply_error(exchange, (openai_error){HTTP_UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type",
                                                  "the Content-Type header must be application/json", NULL});
    return code == STATUS_OK && has_good_type;
}

static void on_request(struct evhttp_request *request, void *context) {
    http_front_end *self = context;
    http_exchange *exchange = http_exchange_open(&self->shared, request);
    const http_route *route = find_route(path_of(exchange));
    if (!route) {
        status_set_message("there is no endpoint at %.200s; %s", path_of(exchange),
                           advice_for(path_of(exchange)));
        http_reply_error(exchange, (openai_error){HTTP_NOTFOUND, "unknown_url", status_message(), NULL});
        return;
    }
    if (!(evhttp_request_get_command(request) &
          (route->get ? EVHTTP_REQ_GET | EVHTTP_REQ_HEAD : EVHTTP_REQ_POST))) {
        http_add_header(exchange, "Allow", route->get ? "GET, HEAD" : "POST");
        status_set_message("%s takes %s", route->path, route->get ? "GET" : "POST");
        http_reply_error(exchange,
                         (openai_error){HTTP_BADMETHOD, "method_not_allowed", status_message(), NULL});
        return;
    }
    if (!admit(self, exchange, route)) return;
    if (route->get)
        route->get(self, exchange);
    else if (evbuffer_get_length(evhttp_request_get_input_buffer(request)) > REQUEST_MAX_BYTES)
        http_reply_error(exchange, http_body_too_large());
    else
        http_run_call(exchange, route->endpoint);
}

static void resume_accepting(evutil_socket_t descriptor, short events, void *listener) {
    (void)descriptor, (void)events;
    evconnlistener_enable(listener);
}

// Out of descriptors, the listener would stay readable and spin.
static void on_accept_failed(struct evconnlistener *listener, void *context) {
    (void)context;
    log_warning("cannot accept an HTTP connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

status http_listen(api_service *service, network_address *address, http_front_end **out) {
    char text[ADDRESS_TEXT_BYTES];
    address_format(address, text);
    TRY(security_check_listener(service->security, AUDIENCE_CLIENTS, text));
    int descriptor;
    TRY(address_listen(address, &descriptor));
    // Accepted sockets inherit this: a token leaves at once.
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    http_front_end *self = *out = NEW(http_front_end);
    *self = (http_front_end){
        .shared = {.service = service, .gates.security = service->security, .chunk = evbuffer_new()},
        .server = evhttp_new(service->loop),
        .is_loopback = address_is_loopback(address),
        .started_s = time(NULL),
    };
    http_gates_install(&self->shared.gates, self->server);
    evhttp_set_gencb(self->server, on_request, self);
    evhttp_set_allowed_methods(self->server, UINT16_MAX);
    evhttp_set_timeout(self->server, HTTP_IDLE_TIMEOUT_S);
    struct evconnlistener *listener = evconnlistener_new(
        service->loop, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, descriptor);
    evhttp_bind_listener(self->server, listener);
    evconnlistener_set_error_cb(listener, on_accept_failed);
    return STATUS_OK;
}

size_t http_open_calls(const http_front_end *self) { return self->shared.open_count; }

void http_destroy(http_front_end *self) {
    if (!self) return;
    evhttp_free(self->server);
    free((void *)self->shared.gates.by_socket.items);
    evbuffer_free(self->shared.chunk);
    buffer_free(&self->shared.events);
    free(self);
}
