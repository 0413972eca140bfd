#include "router/api/fields.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

status field_parse(const char *name, const char *text, size_t length, json_t **out) {
    return json_parse(name, text, length, JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_WIDE_INT_AS_REAL, out);
}

status field_read_flag(const json_t *fields, const char *name, bool *out) {
    const json_t *value = field(fields, name);
    if (!value) return STATUS_OK;
    if (!json_is_boolean(value)) return refuse("%s must be true or false", name);
    *out = json_is_true(value);
    return STATUS_OK;
}

// Some languages write every number with a point, so 5.0 counts.
static bool as_integer(const json_t *value, int64_t *out) {
    double real = json_real_value(value);
    if (json_is_real(value) ? real != trunc(real) || fabs(real) > 0x1p53 : !json_is_integer(value))
        return false;
    *out = json_is_real(value) ? (int64_t)real : json_integer_value(value);
    return true;
}

status field_read_integer(const json_t *fields, const char *name, int64_t least, int64_t most, int64_t *out) {
    const json_t *value = field(fields, name);
    if (!value) return STATUS_OK;
    int64_t integer;
    if (!as_integer(value, &integer) || integer < least || integer > most)
        return refuse("%s must be an integer from %" PRId64 " to %" PRId64, name, least, most);
    *out = integer;
    return STATUS_OK;
}

status field_read_count(const json_t *fields, const char *name, uint32_t least, uint32_t most,
                        uint32_t *out) {
    int64_t integer = *out;
    TRY(field_read_integer(fields, name, least, most, &integer));
    *out = (uint32_t)integer;
    return STATUS_OK;
}

status field_read_number(const json_t *fields, const char *name, float least, float most, float *out) {
    const json_t *value = field(fields, name);
    if (!value) return STATUS_OK;
    float number = (float)json_number_value(value);
    if (!json_is_number(value) || number < least || number > most)
        return refuse("%s must be a number from %g to %g", name, least, most);
    *out = number;
    return STATUS_OK;
}

status field_read_text(const json_t *fields, const char *name, size_t most_bytes, const char **out) {
    const json_t *value = field(fields, name);
    if (!value) return STATUS_OK;
    size_t length = json_string_length(value);
    if (!json_is_string(value) || length > most_bytes || strlen(json_string_value(value)) != length)
        return refuse("%s must be a string of at most %zu bytes, none of them NUL", name, most_bytes);
    *out = json_string_value(value);
    return STATUS_OK;
}

status field_read_tokens(const json_t *value, const char *name, uint32_t vocabulary, token_list *out) {
    if (!json_is_array(value)) return refuse("%s must be an array of token ids", name);
    size_t count = json_array_size(value);
    VECTOR_RESERVE(out, out->count + count);
    for (size_t i = 0; i < count; i++) {
        int64_t token;
        if (!as_integer(json_array_get(value, i), &token) || token < 0 || token >= vocabulary)
            return refuse("%s[%zu] must be a token id in the vocabulary, from 0 to %u", name, i,
                          vocabulary - 1);
        out->items[out->count++] = (int32_t)token;
    }
    return STATUS_OK;
}
