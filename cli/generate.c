// `baton generate`: prints the continuation of one prompt as it arrives.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "cli/sampling_options.h"
#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

enum { PROMPT_LIMIT_BYTES = 16 << 20 };

typedef struct {
    bool as_chat, as_token_ids;
    bool line_is_open;
} generate_state;

static const option generate_option_table[] = {
    {"chat", OPTION_FLAG, offsetof(generate_state, as_chat), NULL, NULL,
     "Send the prompt as a user's message, through the chat template"},
    {"token-ids", OPTION_FLAG, offsetof(generate_state, as_token_ids), NULL, NULL,
     "Take and print token ids, with spaces or commas between them"},
    {},
};

static status print_response(void *context, const ProtobufCMessage *message) {
    generate_state *state = context;
    const Baton__V1__GenerateResponse *response = (const Baton__V1__GenerateResponse *)message;
    for (size_t i = 0; state->as_token_ids && i < response->n_token_ids; i++) {
        printf(state->line_is_open ? " %d" : "%d", response->token_ids[i]);
        state->line_is_open = true;
    }
    if (!state->as_token_ids && *response->text) {
        fputs(response->text, stdout);
        state->line_is_open = true;
    }
    return fflush(stdout) == 0 ? STATUS_OK : fail(STATUS_UNAVAILABLE, "cannot write the answer: %m");
}

static status parse_token_ids(const char *text, Baton__V1__GenerateRequest *request) {
    static const char separators[] = ", \t\r\n[]";
    request->token_ids = NEW_ARRAY(int32_t, strlen(text) / 2 + 1);
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        char *end;
        long token = strtol(text, &end, 10);
        if (end == text || token < 0 || token > INT32_MAX)
            return fail(STATUS_INVALID_ARGUMENT, "with --token-ids the prompt must be numbers, not '%.20s'",
                        text);
        request->token_ids[request->n_token_ids++] = (int32_t)token;
        text = end;
    }
    return STATUS_OK;
}

static status generate(const client_options *client, const sampling_options *sampling, generate_state *state,
                       char *prompt) {
    Baton__V1__GenerateRequest request = BATON__V1__GENERATE_REQUEST__INIT;
    TRY(sampling_options_apply(sampling, &request));
    Baton__V1__Message message = BATON__V1__MESSAGE__INIT, *messages[] = {&message};
    status code = STATUS_OK;
    if (state->as_chat) {
        message.role = "user";
        message.content = prompt;
        request.messages = messages;
        request.n_messages = 1;
    } else if (state->as_token_ids) {
        code = parse_token_ids(prompt, &request);
    } else {
        request.prompt = prompt;
    }
    if (code == STATUS_OK) code = client_call(client, "Generate", &request.base, print_response, state);
    free(request.token_ids);
    // Text that goes to a pipe is the continuation and nothing else.
    if (state->line_is_open && (state->as_token_ids || isatty(STDOUT_FILENO))) putchar('\n');
    return code;
}

status command_generate(int argc, char **argv) {
    client_options client = {};
    sampling_options sampling = sampling_options_unset();
    generate_state state = {};
    option_group groups[] = {
        CLIENT_OPTION_GROUPS(&client), {sampling_option_table, &sampling}, {generate_option_table, &state}};
    command_line command = {
        .usage = "baton generate [OPTIONS] PROMPT",
        .summary =
            "Prints the model's continuation of PROMPT as it arrives. A PROMPT of - is read from standard "
            "input.",
        .groups = groups,
        .group_count = COUNT_OF(groups),
        .max_operands = 1,
    };
    size_t operand_count;
    TRY(options_parse(&command, argc, argv, &operand_count));
    if (operand_count == 0)
        return fail(STATUS_INVALID_ARGUMENT, "give a prompt, as in: baton generate \"Once upon a time\"");
    if (strcmp(argv[0], "-") != 0) return generate(&client, &sampling, &state, argv[0]);

    buffer prompt = {};
    status code = buffer_read_text_file(&prompt, "/dev/stdin", PROMPT_LIMIT_BYTES);
    if (code == STATUS_OK) code = generate(&client, &sampling, &state, prompt.bytes);
    buffer_free(&prompt);
    return code;
}
