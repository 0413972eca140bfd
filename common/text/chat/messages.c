#include "common/text/chat/messages.h"

#include <xxhash.h>

#include "common/base/buffer.h"
#include "common/base/numbers.h"
#include "common/text/json_fields.h"
#include "common/text/json_parse.h"

enum { SHORT_ID_LENGTH = 9 };

const char *const CHAT_ROLES[] = {"system", "developer", "user", "assistant", "tool", "ipython"};
const size_t CHAT_ROLE_COUNT = COUNT_OF(CHAT_ROLES);

static json_t *copy_without_nulls(const json_t *object) {
    json_t *copy = json_object(), *item;
    const char *key;
    json_object_foreach((json_t *)object, key, item) {
        if (!json_is_null(item)) json_object_set_nocheck(copy, key, item);
    }
    return copy;
}

static status append_part(const json_t *part, size_t index, buffer *text) {
    const char *type = field_text(part, "type");
    if (!*type)
        return fail(STATUS_INVALID_ARGUMENT, "content[%zu] must be an object with the type \"text\"", index);
    if (strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
        return fail(STATUS_INVALID_ARGUMENT,
                    "content[%zu] has the type \"%.40s\", but only text is supported", index, type);
    const json_t *words = field(part, type);
    if (!json_is_string(words))
        return fail(STATUS_INVALID_ARGUMENT, "content[%zu].%s must be a string", index, type);
    if (index) buffer_append_text(text, "\n");
    buffer_append(text, json_string_value(words), json_string_length(words));
    return STATUS_OK;
}

static status normalize_content(json_t *message) {
    const json_t *content = field(message, "content");
    if (json_is_string(content)) return STATUS_OK;
    if (content ? !json_is_array(content) : !field_is(message, "role", "assistant"))
        return fail(STATUS_INVALID_ARGUMENT, "content must be a string or a list of text parts");
    buffer text = {};
    buffer_append_text(&text, "");
    status result = STATUS_OK;
    for (size_t i = 0; i < json_array_size(content) && result == STATUS_OK; i++)
        result = append_part(json_array_get(content, i), i, &text);
    json_object_set_new(message, "content", json_stringn_nocheck(text.bytes, text.length));
    buffer_free(&text);
    return result;
}

// A call and its result carry the same id, so they get the same short one.
static void shorten_id(json_t *owner, const char *key) {
    static const char DIGITS[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *id = field_text(owner, key);
    if (strlen(id) == SHORT_ID_LENGTH && strspn(id, DIGITS) == SHORT_ID_LENGTH) return;
    char digits[SHORT_ID_LENGTH];
    uint64_t hash = XXH3_64bits(id, strlen(id));
    for (size_t i = 0; i < sizeof digits; i++, hash /= strlen(DIGITS))
        digits[i] = DIGITS[hash % strlen(DIGITS)];
    json_object_set_new(owner, key, json_stringn(digits, sizeof digits));
}

static status normalize_call(json_t *call, message_dialect dialect) {
    json_t *function = copy_without_nulls(field(call, "function"));
    json_object_set_new(call, "function", function);
    if (!*field_text(function, "name"))
        return fail(STATUS_INVALID_ARGUMENT, "function.name must be a string");
    if (dialect.needs_short_call_ids) shorten_id(call, "id");
    const json_t *arguments = field(function, "arguments");
    if (json_is_object(arguments)) return STATUS_OK;
    if (arguments && !json_is_string(arguments))
        return fail(STATUS_INVALID_ARGUMENT, "function.arguments must be a string of JSON");
    const char *text = field_text(function, "arguments");
    json_t *parsed =
        *text ? json_loadb(text, json_string_length(arguments), JSON_ALLOW_NUL, NULL) : json_object();
    // A model may have written bad JSON, and its history must still be accepted.
    if (parsed) json_object_set_new(function, "arguments", parsed);
    return STATUS_OK;
}

static status normalize_calls(json_t *message, message_dialect dialect) {
    const json_t *given = field(message, "tool_calls");
    if (given && !json_is_array(given)) return fail(STATUS_INVALID_ARGUMENT, "tool_calls must be a list");
    if (!json_array_size(given)) {
        json_object_del(message, "tool_calls");
        return STATUS_OK;
    }
    json_t *calls = json_copy((json_t *)given), *call;
    json_object_set_new(message, "tool_calls", calls);
    size_t i;
    json_array_foreach(calls, i, call) {
        json_array_set_new(calls, i, copy_without_nulls(call));
        if (normalize_call(json_array_get(calls, i), dialect) != STATUS_OK)
            return fail(STATUS_INVALID_ARGUMENT, "tool_calls[%zu].%s", i, status_message());
    }
    return STATUS_OK;
}

// Clients and templates have three names for the same thing.
static status normalize_reasoning(json_t *message) {
    static const char *const NAMES[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        json_t *reasoning = field(message, NAMES[i]);
        if (!reasoning) continue;
        if (!json_is_string(reasoning)) return fail(STATUS_INVALID_ARGUMENT, "%s must be a string", NAMES[i]);
        if (!field(message, "thinking")) json_object_set(message, "thinking", reasoning);
        json_object_set(message, "reasoning_content", reasoning);
        break;
    }
    return STATUS_OK;
}

static status normalize_message(json_t *message, message_dialect dialect) {
    size_t role = 0;
    while (role < CHAT_ROLE_COUNT && !field_is(message, "role", CHAT_ROLES[role])) role++;
    if (role == CHAT_ROLE_COUNT)
        return fail(STATUS_INVALID_ARGUMENT, "role must be system, developer, user, assistant or tool");
    if (field_is(message, "role", "developer") && !dialect.knows_developer_role)
        json_object_set_new(message, "role", json_string("system"));
    if (field_is(message, "role", "tool") && dialect.needs_short_call_ids)
        shorten_id(message, "tool_call_id");
    if (field(message, "function_call"))
        return fail(STATUS_INVALID_ARGUMENT, "function_call is not supported; use tool_calls");
    TRY(normalize_content(message));
    TRY(normalize_reasoning(message));
    return normalize_calls(message, dialect);
}

// These came inside strings, where the request's own limit did not count them.
static size_t count_argument_values(const json_t *messages) {
    size_t count = 0, i, j;
    const json_t *message, *call;
    json_array_foreach(messages, i, message) {
        json_array_foreach(field(message, "tool_calls"), j, call) {
            const json_t *text = field(field(call, "function"), "arguments");
            count += json_count_values(json_string_value(text), json_string_length(text));
        }
    }
    return count;
}

status messages_normalize(const json_t *messages, message_dialect dialect, json_t *out) {
    if (!json_array_size(messages))
        return fail(STATUS_INVALID_ARGUMENT, "messages must be a list with a message in it");
    TRY(json_check_value_count("messages, in the arguments of its calls,", count_argument_values(messages)));
    size_t i;
    const json_t *message;
    json_array_foreach(messages, i, message) {
        json_array_append_new(out, copy_without_nulls(message));
        if (normalize_message(json_array_get(out, i), dialect) != STATUS_OK)
            return fail(STATUS_INVALID_ARGUMENT, "messages[%zu].%s", i, status_message());
    }
    return STATUS_OK;
}

status tools_check(const json_t *tools) {
    if (!json_is_array(tools)) return fail(STATUS_INVALID_ARGUMENT, "tools must be a list");
    size_t i;
    const json_t *tool;
    json_array_foreach(tools, i, tool) {
        const json_t *function = field(tool, "function"), *parameters = field(function, "parameters");
        if (field(tool, "type") && !field_is(tool, "type", "function"))
            return fail(STATUS_INVALID_ARGUMENT, "tools[%zu].type must be \"function\"", i);
        if (!*field_text(function, "name"))
            return fail(STATUS_INVALID_ARGUMENT, "tools[%zu].function.name must be a string", i);
        if (parameters && !json_is_object(parameters))
            return fail(STATUS_INVALID_ARGUMENT, "tools[%zu].function.parameters must be a JSON schema", i);
    }
    return STATUS_OK;
}
