// Parses JSON from a client or a file. A parsed value takes up to a hundred times its bytes, so a limit on
// the text's length alone does not bound the memory.
#pragma once

#include <jansson.h>

#include "common/base/status.h"

enum { JSON_MAX_VALUES = 2 << 20 };

// About how many values make up the one that the text starts with.
size_t json_count_values(const char *text, size_t length);
// Here and below, an error is STATUS_INVALID_ARGUMENT, and its message starts with `name`.
status json_check_value_count(const char *name, size_t count);

// An integer beyond int64_t becomes the nearest double, where jansson would refuse the text.
enum { JSON_WIDE_INT_AS_REAL = 1 << 30 };

// `flags` are jansson's and the one above. The caller releases *out, which is NULL after an error.
status json_parse(const char *name, const char *text, size_t length, size_t flags, json_t **out);
