#include "router/shell/service.h"

#include <signal.h>
#include <stdio.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/metrics/monitor.h"
#include "router/core/snapshot.h"
#include "router/shell/pool.h"
#include "router/shell/telemetry.h"

enum { DRAIN_POLL_US = 10 * 1000, LONGEST_WAIT_S = 1000 * 1000 * 1000 };

static const int stop_signals[] = {SIGTERM, SIGINT};

const option router_option_table[] = {
    {"prefill", OPTION_TEXT, offsetof(router_settings, workers[ROLE_PREFILL]), "HOST:PORT,...", NULL,
     "The prefill workers; a name stands for all of its addresses, and is looked up twice a second"},
    {"decode", OPTION_TEXT, offsetof(router_settings, workers[ROLE_DECODE]), "HOST:PORT,...", NULL,
     "The decode workers, likewise"},
    {"metrics", OPTION_TEXT, offsetof(router_settings, metrics_address), "HOST:PORT", NULL,
     "Serve /metrics, /healthz and /readyz here"},
    {"drain-timeout", OPTION_NUMBER, offsetof(router_settings, drain_timeout_s), "SECONDS", "300",
     "How long open requests may go on after SIGTERM"},
    {},
};

typedef struct {
    const router_settings *settings;
    model *model;
    struct event_base *loop;
    struct event *turn, *signals[COUNT_OF(stop_signals)];
    security *credentials;
    rpc_runtime *runtime;
    router *core;
    worker_pool *pools[ROLE_COUNT];
    api *front;
    monitor *probes;
    bool announced, draining;
    int64_t drain_deadline_us;
} service;

static int64_t now_us(void *context) {
    (void)context;
    return clock_now_us();
}

static void wake(void *context) { event_active(((service *)context)->turn, EV_TIMEOUT, 0); }

static void announce_if_ready(service *self) {
    if (self->announced || !router_is_ready(self->core) || !router_has_every_worker(self->core)) return;
    self->announced = true;
    printf("ready on %s %s\n", api_grpc_address(self->front), api_http_address(self->front));
    fflush(stdout);
}

static bool has_drained(const service *self) {
    size_t open_calls = api_open_calls(self->front);
    if (open_calls && clock_now_us() < self->drain_deadline_us) return false;
    if (open_calls) log_warning("the drain is over, and cuts off %zu calls", open_calls);
    return true;
}

static void on_turn(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    service *self = context;
    int64_t next_us = router_run(self->core);
    int64_t wait_us = MAX(0, next_us - clock_now_us());
    announce_if_ready(self);
    if (self->draining) {
        if (has_drained(self)) event_base_loopbreak(self->loop);
        wait_us = MIN(wait_us, DRAIN_POLL_US);
    }
    event_add(self->turn, &(struct timeval){wait_us / 1000000, wait_us % 1000000});
}

static void on_stop_signal(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    service *self = context;
    if (self->draining) {
        self->drain_deadline_us = 0;
    } else {
        log_info("draining %zu open calls", api_open_calls(self->front));
        self->draining = true;
        self->drain_deadline_us = clock_now_us() + (int64_t)(self->settings->drain_timeout_s * 1e6);
        api_drain(self->front);
    }
    wake(self);
}

static health check_health(void *context) {
    const service *self = context;
    return router_is_ready(self->core) && !self->draining ? HEALTH_READY : HEALTH_UNREADY;
}

static void collect_metrics(void *context) { router_telemetry_collect(((service *)context)->core); }

static status start_core(service *self) {
    router_options options = {
        .limits = self->settings->limits,
        .hooks = {.now_us = now_us, .wake = wake, .context = self},
        .model_name = self->model->name,
        .identity = self->model->identity,
        .vocabulary = self->model->config.vocabulary,
    };
    ASSERT(getrandom(&options.seed, sizeof options.seed, 0) == sizeof options.seed);
    worker_pool_set_hooks(&options.hooks);
    router_telemetry_set_hooks(&options.hooks);
    self->turn = evtimer_new(self->loop, on_turn, self);
    self->core = router_create(&options);
    wake(self);
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        worker_pool_options pool = {
            role, self->settings->workers[role], self->core, self->loop, self->runtime, self->credentials};
        TRY(worker_pool_create(&pool, &self->pools[role]));
    }
    return STATUS_OK;
}

static status start(service *self) {
    const router_settings *settings = self->settings;
    TRY(security_open(&settings->security, self->loop, &self->credentials));
    TRY(model_open(&settings->model, MODEL_WITHOUT_WEIGHTS, &self->model));
    self->runtime = rpc_runtime_create(self->loop);
    TRY(start_core(self));
    api_context context = {
        .loop = self->loop,
        .runtime = self->runtime,
        .core = self->core,
        .model = self->model,
        .security = self->credentials,
    };
    TRY(api_start(&settings->api, &context, &self->front));
    monitor_options probes = {settings->metrics_address, METRICS_OF_ROUTER, check_health, collect_metrics,
                              self};
    TRY(monitor_start(self->loop, &probes, &self->probes));
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        self->signals[i] = evsignal_new(self->loop, stop_signals[i], on_stop_signal, self);
        event_add(self->signals[i], NULL);
    }
    return STATUS_OK;
}

static void stop(service *self) {
    monitor_stop(self->probes);
    if (self->front) api_stop(self->front);
    if (self->core) router_destroy(self->core);
    for (int role = 0; role < ROLE_COUNT; role++) worker_pool_destroy(self->pools[role]);
    if (self->turn) event_free(self->turn);
    if (self->runtime) rpc_runtime_destroy(self->runtime);
    model_close(self->model);
    if (self->credentials) security_close(self->credentials);
    for (size_t i = 0; i < COUNT_OF(stop_signals) && self->signals[i]; i++) event_free(self->signals[i]);
    event_base_free(self->loop);
}

status router_serve(const router_settings *settings) {
    const option_range ranges[] = {
        {"max-queue-wait", settings->limits.max_queue_wait_s, 1e-3, LONGEST_WAIT_S},
        {"failover-wait", settings->limits.failover_wait_s, 0, LONGEST_WAIT_S},
        {"drain-timeout", settings->drain_timeout_s, 0, LONGEST_WAIT_S},
    };
    TRY(options_check_ranges(ranges, COUNT_OF(ranges)));
    signal(SIGPIPE, SIG_IGN);
    service self = {.settings = settings, .loop = event_base_new()};
    status result = start(&self);
    char reason[STATUS_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "%s", status_message());
    if (result == STATUS_OK) event_base_dispatch(self.loop);
    stop(&self);
    return fail(result, "%s", reason);
}
