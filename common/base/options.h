// Command-line options as tables. One table yields the flags, the BATON_* environment variables and --help.
// A flag beats its variable, which beats the default.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

typedef enum {
    OPTION_FLAG,     // bool; takes no value, or =true or =false
    OPTION_TEXT,     // const char *, pointing into the arguments or the environment
    OPTION_COUNT,    // uint32_t
    OPTION_INTEGER,  // int64_t
    OPTION_NUMBER,   // double, finite
    OPTION_BYTES,    // uint64_t; takes suffixes such as MB, GiB and G (which is GiB)
    OPTION_CHOICE,   // int or an enum: the index of the value in `value_name`, written as "a|b|c"
} option_kind;

typedef struct {
    const char *name;  // "max-batch" is --max-batch and BATON_MAX_BATCH; NULL ends a table
    option_kind kind;
    size_t offset;           // of the field in the group's values
    const char *value_name;  // shown by --help
    const char *fallback;    // the default, as a user would type it; NULL leaves the field as it is
    const char *help;
} option;

typedef struct {
    const option *options;
    void *values;
} option_group;

typedef struct {
    const char *usage;    // such as "baton generate [OPTIONS] PROMPT"
    const char *summary;  // a sentence or two for --help
    const option_group *groups;
    size_t group_count;
    size_t max_operands;
} command_line;

// Parses argv[1..]. Moves the operands to argv[0..] and sets *operand_count, if not NULL.
// For --help, prints the help and returns STATUS_CANCELLED.
status options_parse(const command_line *command, int argc, char **argv, size_t *operand_count);

typedef struct {
    const char *name;  // of the flag
    double value, least, most;
} option_range;

// Fails for the first value that is out of its range.
status options_check_ranges(const option_range *ranges, size_t count);

// What `main` returns for a result: logs a failure, and treats --help as success.
int options_exit_code(status result);
