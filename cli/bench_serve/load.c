#include "cli/bench_serve/load.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/numbers.h"

// Requests are started this many at a time, so that a burst does not delay the timing of tokens.
enum { STARTS_PER_TURN = 16 };

typedef struct load_stream load_stream;

typedef struct {
    struct event_base *loop;
    load_target *target;
    const workload *requests;
    const load_options *options;
    load_record *record;
    struct event *pump;
    token_vector prompt;
    int64_t start_us;
    size_t started;
    VECTOR(load_stream *) running;
} load_driver;

struct load_stream {
    load_driver *driver;
    size_t index;  // in the driver's `running`
    void *call;    // the target's
    bool has_missed;
    const workload_request *request;
    int64_t due_us, first_us, last_us;
};

double load_sample_per_token_ms(const load_sample *sample) {
    return sample->output_tokens > 1
               ? (sample->last_token_ms - sample->first_token_ms) / (sample->output_tokens - 1)
               : NAN;
}

bool latency_limits_admit(const latency_limits *limits, const load_sample *sample) {
    return !(limits->first_token_ms > 0 && sample->first_token_ms > limits->first_token_ms) &&
           !(limits->per_token_ms > 0 && load_sample_per_token_ms(sample) > limits->per_token_ms);
}

static void pump_after(const load_driver *self, int64_t wait_us) {
    evtimer_add(self->pump, &((struct timeval){.tv_sec = wait_us / 1000000, .tv_usec = wait_us % 1000000}));
}

static void count_miss(load_stream *stream) {
    if (stream->has_missed) return;
    stream->has_missed = true;
    stream->driver->record->misses++;
    pump_after(stream->driver, 0);
}

static void on_tokens(void *context, uint32_t count) {
    (void)count;
    load_stream *stream = context;
    int64_t now_us = clock_now_us();
    if (stream->first_us) {
        VECTOR_PUSH(&stream->driver->record->gaps_ms, (double)(now_us - stream->last_us) / 1e3);
    } else {
        stream->first_us = now_us;
        const latency_limits *limits = stream->driver->options->limits;
        load_sample so_far = {.first_token_ms = (double)(now_us - stream->due_us) / 1e3};
        if (limits && !latency_limits_admit(limits, &so_far)) count_miss(stream);
    }
    stream->last_us = now_us;
}

static void on_ended(void *context, const load_result *result) {
    load_stream *stream = context;
    load_record *record = stream->driver->record;
    const workload_request *request = stream->request;
    const latency_limits *limits = stream->driver->options->limits;
    load_sample sample = {request->input_tokens, request->output_tokens, result->cached_tokens,
                          (double)(stream->first_us - stream->due_us) / 1e3,
                          (double)(stream->last_us - stream->due_us) / 1e3};
    bool is_whole =
        result->code == STATUS_OK && stream->first_us && result->output_tokens == request->output_tokens;
    if (!is_whole || (limits && !latency_limits_admit(limits, &sample))) count_miss(stream);
    if (is_whole) {
        VECTOR_PUSH(&record->samples, sample);
    } else if (record->failed++ == 0) {
        record->first_failure = result->code != STATUS_OK
                                    ? string_copy(result->message)
                                    : string_format("the stream had %u of %u tokens", result->output_tokens,
                                                    request->output_tokens);
    }
    load_driver *driver = stream->driver;
    load_stream *last = driver->running.items[--driver->running.count];
    last->index = stream->index;
    driver->running.items[last->index] = last;
    pump_after(driver, 0);
    free(stream);
}

static void start_next(load_driver *self, int64_t scheduled_us) {
    const workload_request *request = &self->requests->requests.items[self->started];
    workload_write_prompt(self->requests, self->started++, &self->prompt);
    load_stream *stream = NEW(load_stream);
    *stream = (load_stream){.driver = self,
                            .index = self->running.count,
                            .request = request,
                            .due_us = self->requests->is_timed ? scheduled_us : clock_now_us()};
    VECTOR_PUSH(&self->running, stream);
    load_request message = {self->prompt.items, request->input_tokens, request->output_tokens,
                            self->options->temperature};
    self->target->send(self->target, &message, stream, &stream->call);
}

static void abandon(load_driver *self) {
    for (size_t i = 0; i < self->running.count; i++) {
        self->target->cancel(self->running.items[i]->call);
        free(self->running.items[i]);
    }
    self->record->abandoned = self->running.count;
    self->running.count = 0;
    event_base_loopbreak(self->loop);
}

// Starts what is due, and ends the run when nothing is left.
static void on_pump(evutil_socket_t descriptor, short events, void *context) {
    (void)descriptor, (void)events;
    load_driver *self = context;
    const load_options *options = self->options;
    if (options->limits && self->record->misses > options->most_misses) {
        abandon(self);
        return;
    }
    for (size_t turn = 0; self->started < self->requests->requests.count; turn++) {
        int64_t now_us = clock_now_us() - self->start_us;
        int64_t arrival_us = self->requests->requests.items[self->started].arrival_us;
        if (!self->requests->is_timed && options->duration_s > 0 &&
            (double)now_us > options->duration_s * 1e6)
            break;
        if (options->concurrency && self->running.count >= options->concurrency) return;
        if (arrival_us > now_us || turn == STARTS_PER_TURN) {
            pump_after(self, MAX(arrival_us - now_us, 0));
            return;
        }
        start_next(self, self->start_us + arrival_us);
    }
    if (self->running.count == 0) event_base_loopbreak(self->loop);
}

static void on_progress(evutil_socket_t descriptor, short events, void *context) {
    (void)descriptor, (void)events;
    const load_driver *self = context;
    fprintf(stderr, "\r\033[K%.0f s: %zu done, %zu failed, %zu running",
            (double)(clock_now_us() - self->start_us) / 1e6, self->record->samples.count,
            self->record->failed, self->running.count);
}

void load_run(struct event_base *loop, load_target *target, const workload *requests,
              const load_options *options, load_record *record) {
    static const load_sink sink = {on_tokens, on_ended};
    target->sink = &sink;
    load_driver self = {
        .loop = loop, .target = target, .requests = requests, .options = options, .record = record};
    self.pump = evtimer_new(loop, on_pump, &self);
    struct event *progress = event_new(loop, -1, EV_PERSIST, on_progress, &self);
    if (isatty(STDERR_FILENO)) event_add(progress, &(struct timeval){.tv_sec = 1});
    clock_t start_cpu = clock();
    self.start_us = clock_now_us();
    pump_after(&self, 0);
    event_base_loop(loop, EVLOOP_NO_EXIT_ON_EMPTY);
    record->elapsed_s = (double)(clock_now_us() - self.start_us) / 1e6;
    record->own_cpu_s = (double)(clock() - start_cpu) / CLOCKS_PER_SEC;
    if (isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    event_free(progress);
    event_free(self.pump);
    free(self.prompt.items);
    free((void *)self.running.items);
}

void load_record_free(load_record *self) {
    free(self->samples.items);
    free(self->gaps_ms.items);
    free(self->first_failure);
}
