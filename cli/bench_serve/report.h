// A run's figures: as JSON, as a table, and against those of a saved run.
#pragma once

#include <jansson.h>

#include "cli/bench_serve/load.h"

extern const option latency_limit_option_table[];

// A new reference. Sorts the record's gaps.
json_t *report_create(load_record *record, const workload *requests, const latency_limits *limits);
void report_print(const json_t *report);
// One line of JSON, which the caller frees.
char *report_format(const json_t *report);
// Replaces the file with that line. Does nothing if `path` is NULL.
status report_save(const json_t *report, const char *path);

// Prints each change to standard error, and fails if a figure is worse by more than `tolerance`, a fraction.
// The runs of two sweeps are compared where their concurrency is the same.
status report_compare(const json_t *report, const json_t *baseline, double tolerance);
