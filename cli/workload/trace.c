#include "cli/workload/trace.h"

#include <jansson.h>
#include <string.h>
#include <time.h>

#include "common/base/buffer.h"
#include "common/text/json_parse.h"

enum { TRACE_LIMIT_BYTES = 1 << 30 };

#define TIME_LIMIT_US 4e18

static const char azure_header[] = "TIMESTAMP,ContextTokens,GeneratedTokens";

// A recorded answer may be empty, but a request asks for at least one token.
static status add_request(workload *into, double arrival_us, double input, double output,
                          size_t first_block) {
    if (!(arrival_us >= 0 && arrival_us < TIME_LIMIT_US))
        return fail(STATUS_INVALID_ARGUMENT, "the time is out of range");
    if (!(input >= 1 && input <= WORKLOAD_MAX_TOKENS && output >= 0 && output <= WORKLOAD_MAX_TOKENS)) {
        return fail(STATUS_INVALID_ARGUMENT, "lengths must be from 1 to %d tokens", WORKLOAD_MAX_TOKENS);
    }
    workload_request request = {
        .arrival_us = (int64_t)arrival_us,
        .input_tokens = (uint32_t)input,
        .output_tokens = output < 1 ? 1 : (uint32_t)output,
        .first_block = first_block,
        .block_count = into->block_ids.count - first_block,
    };
    VECTOR_PUSH(&into->requests, request);
    return STATUS_OK;
}

static status add_mooncake_request(json_t *entry, workload *into) {
    double time_ms, input, output;
    json_t *ids = NULL;
    json_error_t error;
    if (json_unpack_ex(entry, &error, 0, "{s:F, s:F, s:F, s?o}", "timestamp", &time_ms, "input_length",
                       &input, "output_length", &output, "hash_ids", &ids) != 0) {
        return fail(STATUS_INVALID_ARGUMENT, "%s", error.text);
    }
    size_t first_block = into->block_ids.count;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!json_is_integer(id)) return fail(STATUS_INVALID_ARGUMENT, "hash_ids must be integers");
        VECTOR_PUSH(&into->block_ids, (uint64_t)json_integer_value(id));
    }
    return add_request(into, time_ms * 1000, input, output, first_block);
}

static status read_mooncake_line(const char *line, workload *into) {
    json_t *entry;
    if (json_parse("it", line, strlen(line), 0, &entry) != STATUS_OK) {
        return fail(STATUS_INVALID_ARGUMENT,
                    "%s; a trace is Mooncake's JSON lines, or CSV under the header %s", status_message(),
                    azure_header);
    }
    status result = add_mooncake_request(entry, into);
    json_decref(entry);
    return result;
}

// Drops a row's spaces after commas, and the quotes around cells. Quotes around a comma stay, to be refused.
static void unquote_cells(char *row) {
    char *kept = row;
    for (const char *cell = row; *cell;) {
        cell += strspn(cell, " ");
        size_t length = strcspn(cell, ",\r");
        size_t quote = length >= 2 && cell[0] == '"' && cell[length - 1] == '"';
        memmove(kept, cell + quote, length - 2 * quote);
        kept += length - 2 * quote;
        cell += length;
        if (*cell) *kept++ = *cell++;
    }
    *kept = '\0';
}

static status read_azure_line(const char *line, workload *into) {
    struct tm date = {};
    char *rest = strptime(line, "%Y-%m-%d %H:%M:%S", &date);
    if (!rest) rest = strptime(line, "%Y-%m-%dT%H:%M:%S", &date);
    double fraction_s = rest && *rest == '.' ? strtod(rest, &rest) : 0, lengths[2];
    if (rest) rest = strchr(rest, ',');  // past any time zone
    for (size_t i = 0; i < 2; i++) {
        char *field = rest && *rest == ',' ? rest + 1 : NULL;
        if (field) lengths[i] = strtod(field, &rest);
        if (!field || rest == field) {
            return fail(STATUS_INVALID_ARGUMENT, "expected a row such as 2023-11-16 18:15:46.68,374,44");
        }
    }
    return add_request(into, ((double)timegm(&date) + fraction_s) * 1e6, lengths[0], lengths[1],
                       into->block_ids.count);
}

static status read_lines(const char *path, char *text, workload *into) {
    status (*read_line)(const char *, workload *) = read_mooncake_line;
    char *line;
    for (size_t number = 1; (line = strsep(&text, "\n")); number++) {
        if (!line[strspn(line, ", \t\r")]) continue;
        if (!strchr(line, '{')) unquote_cells(line);
        if (!into->requests.count && strncmp(line, azure_header, strlen(azure_header)) == 0) {
            read_line = read_azure_line;
        } else if (read_line(line, into) != STATUS_OK) {
            return fail(STATUS_INVALID_ARGUMENT, "%s, line %zu: %s", path, number, status_message());
        }
    }
    return into->requests.count ? STATUS_OK : fail(STATUS_INVALID_ARGUMENT, "%s holds no requests", path);
}

static int compare_arrivals(const void *a, const void *b) {
    const workload_request *left = a, *right = b;
    if (left->arrival_us != right->arrival_us) return left->arrival_us < right->arrival_us ? -1 : 1;
    return (left->first_block > right->first_block) - (left->first_block < right->first_block);
}

status trace_read(const char *path, workload *into) {
    buffer text = {};
    status result = buffer_read_text_file(&text, path, TRACE_LIMIT_BYTES);
    if (result == STATUS_OK) result = read_lines(path, text.bytes, into);
    buffer_free(&text);
    TRY(result);
    qsort(into->requests.items, into->requests.count, sizeof(workload_request), compare_arrivals);
    int64_t start_us = into->requests.items[0].arrival_us;
    for (size_t i = 0; i < into->requests.count; i++) into->requests.items[i].arrival_us -= start_us;
    return STATUS_OK;
}
