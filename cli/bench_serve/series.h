// Several runs in one report, whose "runs" has a report for each. Each run has new prompts, so that none
// finds an earlier one's in a cache.
#pragma once

#include "cli/bench_serve/run.h"

typedef struct {
    const char *concurrencies;  // of a sweep: a list such as "1,8,64"
    double attainment_percent;  // of a search
    double step;            // the factor by which a search moves until it has the goodput between two runs
    double time_limit_s;    // no run starts after this, and the report says "cut_short"; 0 for no limit
    const char *save_path;  // or NULL; gets the report so far after each run
} series_options;

status series_sweep(const run_settings *settings, const series_options *options, json_t **report);
// Varies the trace's speed, or else the rate, and reports the highest rate of arrivals that was attained as
// "sustained_requests_per_s".
status series_find_goodput(const run_settings *settings, const series_options *options, json_t **report);

void series_print(const json_t *report);
