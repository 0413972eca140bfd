#include "common/text/json_parse.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/buffer.h"

size_t json_count_values(const char *text, size_t length) {
    size_t count = 1, depth = 0;
    bool in_string = false;
    for (size_t i = 0; i < length; i++) {
        char next = text[i];
        if (in_string) {
            i += next == '\\';
            in_string = next != '"';
        } else if (next == '"') {
            in_string = true;
        } else if (next == '[' || next == '{') {
            depth++;
            count++;
        } else if (next == ']' || next == '}') {
            if (depth-- <= 1) break;
        } else if (next == ',') {
            if (depth == 0) break;
            count++;
        }
    }
    return count;
}

status json_check_value_count(const char *name, size_t count) {
    if (count <= JSON_MAX_VALUES) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "%s holds more than the limit of %d values", name, JSON_MAX_VALUES);
}

// Copies `text`, which a NUL follows, and gives an exponent to each integer that jansson cannot hold.
static void widen_integers(const char *text, size_t length, buffer *out) {
    size_t copied = 0;
    bool in_string = false;
    for (size_t i = 0; i < length; i++) {
        if (in_string) {
            in_string = text[i] != '"';
            i += text[i] == '\\';
        } else if (text[i] == '-' || (text[i] >= '0' && text[i] <= '9')) {
            size_t end = i + strspn(text + i, "+-.0123456789Ee");
            char *digits_end;
            errno = 0;
            (void)strtoll(text + i, &digits_end, 10);
            i = end - 1;
            if (errno != ERANGE || digits_end != text + end) continue;
            buffer_append(out, text + copied, end - copied);
            buffer_append_text(out, "e0");
            copied = end;
        } else {
            in_string = text[i] == '"';
        }
    }
    buffer_append(out, text + copied, length - copied);
}

static json_t *load(const char *text, size_t length, size_t flags, json_error_t *error) {
    size_t jansson_flags = flags & ~(size_t)JSON_WIDE_INT_AS_REAL;
    json_t *value = json_loadb(length ? text : "", length, jansson_flags, error);
    if (value || flags == jansson_flags || json_error_code(error) != json_error_numeric_overflow)
        return value;
    buffer terminated = {}, widened = {};
    buffer_append(&terminated, text, length);
    widen_integers(terminated.bytes, length, &widened);
    buffer_free(&terminated);
    value = json_loadb(widened.bytes, widened.length, jansson_flags, error);
    buffer_free(&widened);
    return value;
}

status json_parse(const char *name, const char *text, size_t length, size_t flags, json_t **out) {
    *out = NULL;
    if (length > JSON_MAX_VALUES) TRY(json_check_value_count(name, json_count_values(text, length)));
    json_error_t error;
    *out = load(text, length, flags, &error);
    if (*out) return STATUS_OK;
    if (json_error_code(&error) == json_error_stack_overflow)
        return fail(STATUS_INVALID_ARGUMENT, "%s nests deeper than the limit of %d levels", name,
                    JSON_PARSER_MAX_DEPTH);
    if (json_error_code(&error) == json_error_invalid_utf8)
        return fail(STATUS_INVALID_ARGUMENT, "%s is not valid UTF-8 at byte %d", name, error.position);
    return fail(STATUS_INVALID_ARGUMENT, "%s is not valid JSON: %s, at line %d, column %d", name, error.text,
                error.line, error.column);
}
