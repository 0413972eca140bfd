// One timed run against a server, from its settings to its report.
#pragma once

#include "cli/bench_serve/report.h"

typedef struct {
    target_options target;
    workload_options workload;
    load_options load;
    latency_limits limits;
    double attainment_percent;  // if not 0, the run is abandoned once it cannot reach this
    bool skip_warm_up;
} run_settings;

// Requests that fail are no failure here: the report counts them, and has the cause as "first_failure".
status bench_run(const run_settings *given, json_t **report);
