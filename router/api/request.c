#include "router/api/request.h"

#include <string.h>

#include "common/base/numbers.h"
#include "common/text/detokenizer.h"
#include "router/api/fields.h"

enum { MODEL_NAME_BYTES = 4096, COMPLETIONS_DEFAULT_MAX_TOKENS = 16, PRIORITY_RANGE = 100 };

// Fields of OpenAI's API and of other servers that would change the answer. Each may still have its `neutral`
// value, which is JSON.
static const struct {
    const char *name, *neutral, *advice;
} unsupported_fields[] = {
    {"allowed_token_ids", NULL, "use logit_bias or a constraint"},
    {"audio", NULL, "the answer is text"},
    {"bad_words", "[]", "use logit_bias"},
    {"best_of", "1", "use n with logprobs"},
    {"chat_template", NULL, "start the router with --chat-template"},
    {"documents", "[]", "pass them in chat_template_kwargs"},
    {"dry_multiplier", "0", "use repetition_penalty"},
    {"function_call", "\"none\"", "use tool_choice"},
    {"functions", "[]", "use tools"},
    {"grammar", NULL, "use a JSON schema or a regex"},
    {"guided_grammar", NULL, "use a JSON schema or a regex"},
    {"include_stop_str_in_output", "false", "stop strings are never sent"},
    {"length_penalty", "1", "there is no beam search"},
    {"logits_processors", "[]", "use logit_bias or a constraint"},
    {"mirostat", "0", "use top_p, top_k or min_p"},
    {"modalities", "[\"text\"]", "the answer is text"},
    {"moderation", NULL, "moderate the text in the client"},
    {"prompt_embeds", NULL, "send text or token ids"},
    {"prompt_logprobs", NULL, "use echo with logprobs"},
    {"reasoning_effort", NULL, "pass what the model's template takes in chat_template_kwargs"},
    {"suffix", "\"\"", "write the model's fill-in-the-middle tokens in the prompt"},
    {"truncate_prompt_tokens", NULL, "shorten the prompt with /tokenize"},
    {"typical_p", "1", "use top_p, top_k or min_p"},
    {"use_beam_search", "false", "use n with logprobs"},
    {"verbosity", "\"medium\"", "ask for the length in the prompt"},
    {"web_search_options", NULL, "offer a search function in tools"},
};

static bool is_neutral(const json_t *value, const char *neutral_text) {
    if (!neutral_text) return false;
    json_t *neutral = json_loads(neutral_text, JSON_DECODE_ANY, NULL);
    bool equal = json_is_number(value) && json_is_number(neutral)
                     ? json_number_value(value) == json_number_value(neutral)
                     : json_equal(value, neutral);
    json_decref(neutral);
    return equal;
}

static status refuse_unsupported(const json_t *fields) {
    for (size_t i = 0; i < COUNT_OF(unsupported_fields); i++) {
        const json_t *value = field(fields, unsupported_fields[i].name);
        if (value && !is_neutral(value, unsupported_fields[i].neutral))
            return refuse("%s is not supported; %s", unsupported_fields[i].name,
                          unsupported_fields[i].advice);
    }
    return STATUS_OK;
}

status request_check_model(const served_model *served, const char *name) {
    if (!name || !*name || strcmp(name, served->name) == 0) return STATUS_OK;
    return fail(STATUS_NOT_FOUND, "model must be '%s', which this router serves, not '%.200s'", served->name,
                name);
}

static status read_stops(api_request *self, const served_model *served, const json_t *fields) {
    const json_t *stops = field(fields, "stop");
    if (!stops) return STATUS_OK;
    size_t count = json_is_array(stops) ? json_array_size(stops) : 1;
    if (count > REQUEST_MAX_STOPS)
        return refuse("stop has %zu strings; the limit is %d", count, REQUEST_MAX_STOPS);
    for (size_t i = 0, total_bytes = 0; i < count; i++) {
        const json_t *stop = json_is_array(stops) ? json_array_get(stops, i) : stops;
        size_t length = json_string_length(stop);
        if (!json_is_string(stop) || strlen(json_string_value(stop)) != length)
            return refuse("stop must be a string or an array of strings, with no NUL character");
        total_bytes += length;
        if (total_bytes > REQUEST_MAX_STOP_BYTES)
            return refuse("stop has more than the limit of %d bytes in all", REQUEST_MAX_STOP_BYTES);
        if (length) VECTOR_PUSH(&self->stops, string_copy(json_string_value(stop)));
    }
    if (self->stops.count && !served->tokenizer)
        return refuse("stop needs a tokenizer, and this model has none; use stop_token_ids");
    return STATUS_OK;
}

// What the client gets, and in what form.
static status read_delivery(api_request *self, api_endpoint endpoint, const json_t *fields) {
    self->stream = endpoint == ENDPOINT_GENERATE;
    TRY(field_read_flag(fields, "stream", &self->stream));
    const json_t *stream_options = field(fields, "stream_options");
    if (stream_options && !json_is_object(stream_options)) return refuse("stream_options must be an object");
    TRY(field_read_flag(stream_options, "include_usage", &self->stream_usage));
    TRY(field_read_flag(fields, "return_token_ids", &self->return_token_ids));
    TRY(field_read_flag(fields, "echo", &self->echo));
    if (self->echo && field(fields, "messages")) return refuse("echo needs a prompt, not messages");
    bool skip_special_tokens = true;
    TRY(field_read_flag(fields, "skip_special_tokens", &skip_special_tokens));
    self->keep_special_tokens = !skip_special_tokens;
    return STATUS_OK;
}

static status read_scheduling(api_request *self, const json_t *fields) {
    int64_t priority = 0;
    TRY(field_read_integer(fields, "priority", -PRIORITY_RANGE, PRIORITY_RANGE, &priority));
    self->generation.priority = (int32_t)priority;
    const char *salt = "";
    TRY(field_read_text(fields, "cache_salt", REQUEST_MAX_SALT_BYTES, &salt));
    buffer_append_text(&self->salt, salt);
    self->generation.salt = self->salt.bytes;
    self->generation.choice_count = 1;
    return field_read_count(fields, "n", 1, MAX_CHOICES, &self->generation.choice_count);
}

// Gives each prompt its limit on new tokens.
static status read_lengths(api_request *self, const served_model *served, api_endpoint endpoint,
                           const json_t *fields) {
    const char *name = field(fields, "max_completion_tokens") ? "max_completion_tokens" : "max_tokens";
    bool is_set = field(fields, name) != NULL;
    uint32_t wanted = served->defaults->max_tokens;
    if (!wanted)
        wanted = endpoint == ENDPOINT_COMPLETIONS ? COMPLETIONS_DEFAULT_MAX_TOKENS : served->max_context;
    TRY(field_read_count(fields, name, self->echo ? 0 : 1, INT32_MAX, &wanted));
    uint32_t *least = &self->generation.min_tokens;
    TRY(field_read_count(fields, "min_tokens", 0, is_set ? wanted : served->max_context, least));

    uint32_t needed = is_set ? wanted : MAX(*least, 1);
    for (size_t i = 0; i < self->prompts.count; i++) {
        api_prompt *prompt = &self->prompts.items[i];
        uint32_t room = served->max_context - (uint32_t)prompt->tokens.count;
        if (!room && !is_set)
            return fail(STATUS_OUT_OF_RANGE,
                        "the prompt fills the model's maximum context length of %u tokens; shorten it",
                        served->max_context);
        if (needed > room)
            return fail(
                STATUS_OUT_OF_RANGE,
                "%s asks for %u tokens after a prompt of %zu, but the model's maximum context length is %u "
                "tokens; shorten the prompt or ask for fewer",
                is_set ? name : "min_tokens", needed, prompt->tokens.count, served->max_context);
        prompt->max_tokens = MIN(MAX(wanted, needed), room);
    }
    return STATUS_OK;
}

static status check_echo_size(const api_request *self) {
    size_t entries = 0,
           per_token = (size_t)self->generation.choice_count * (1 + self->generation.sampling.top_logprobs);
    for (size_t i = 0; i < self->prompts.count; i++)
        entries += self->prompts.items[i].tokens.count * per_token;
    if (entries <= REQUEST_MAX_ECHOED) return STATUS_OK;
    return refuse("echo would return %zu tokens and top logprobs; the limit is %d, so lower n or logprobs",
                  entries, REQUEST_MAX_ECHOED);
}

static status read_generation(api_request *self, const served_model *served, api_endpoint endpoint,
                              const json_t *fields) {
    // The quick checks come first, so that a mistake is refused before anything is tokenised.
    TRY(refuse_unsupported(fields));
    TRY(read_delivery(self, endpoint, fields));
    TRY(read_scheduling(self, fields));
    TRY(read_stops(self, served, fields));
    TRY(request_read_sampling(self, served, fields));
    TRY(request_read_prompts(self, served, endpoint, fields, served->max_context));
    TRY(read_lengths(self, served, endpoint, fields));
    if (self->echo) TRY(check_echo_size(self));
    return request_read_constraint(self, served, fields);
}

static status read_detokenize(api_request *self, const served_model *served, const json_t *fields) {
    if (!served->tokenizer) return refuse("model '%s' has no tokenizer", served->name);
    VECTOR_PUSH(&self->prompts, (api_prompt){});
    api_prompt *prompt = self->prompts.items;
    const char *name = field(fields, "tokens") ? "tokens" : "token_ids";
    const json_t *tokens = field(fields, name);
    if (tokens) TRY(field_read_tokens(tokens, name, served->vocabulary, &prompt->tokens));
    bool skip_special_tokens = false;
    TRY(field_read_flag(fields, "skip_special_tokens", &skip_special_tokens));
    detokenize(served->tokenizer, prompt->tokens.items, prompt->tokens.count, !skip_special_tokens,
               &prompt->text);
    return STATUS_OK;
}

status request_read(api_request *self, const served_model *served, api_endpoint endpoint,
                    const json_t *fields) {
    if (!json_is_object(fields)) return refuse("the request must be a JSON object");
    const char *model_name = NULL;
    TRY(field_read_text(fields, "model", MODEL_NAME_BYTES, &model_name));
    TRY(request_check_model(served, model_name));
    switch (endpoint) {
        case ENDPOINT_TOKENIZE: return request_read_prompts(self, served, endpoint, fields, 0);
        case ENDPOINT_DETOKENIZE: return read_detokenize(self, served, fields);
        default: return read_generation(self, served, endpoint, fields);
    }
}

void request_free(api_request *self) {
    for (size_t i = 0; i < self->prompts.count; i++) {
        free(self->prompts.items[i].tokens.items);
        buffer_free(&self->prompts.items[i].text);
    }
    for (size_t i = 0; i < self->stops.count; i++) free(self->stops.items[i]);
    free(self->prompts.items);
    free((void *)self->stops.items);
    free(self->stop_tokens.items);
    free(self->biases.items);
    buffer_free(&self->grammar);
    buffer_free(&self->salt);
}
