// `baton chat`: a conversation in the terminal. Answers go to standard output, and all else to standard
// error.
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "cli/sampling_options.h"
#include "common/base/buffer.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

#define HELP \
    "/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C stops an answer. End a line with \\ to go on."
#define BLANKS " \t\n"

// Lines that arrive this close together were pasted, and make one message.
enum { PASTE_GAP_MS = 20 };

typedef struct {
    const char *system;
    client_options client;
    Baton__V1__GenerateRequest request;  // all but the messages
    VECTOR(Baton__V1__Message *) history;
    bool is_terminal;
    const char *dim, *bold, *plain;  // escape codes, or empty
} chat_session;

typedef struct {
    const chat_session *session;
    buffer text;
    int64_t sent_us, first_us, last_us;
    size_t tokens, first_tokens;
    uint32_t prompt_tokens, cached_tokens;
    bool is_reasoning, is_cut_off;
} chat_turn;

static const option chat_option_table[] = {
    {"system", OPTION_TEXT, offsetof(chat_session, system), "TEXT", NULL, "A system message to begin with"},
    {},
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number) {
    (void)number;
    interrupted = 1;
}

// The first Ctrl-C only sets the flag, and a second one before it is cleared ends the program.
static void catch_interrupt(void) {
    interrupted = 0;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND}, NULL);
}

static void note(const chat_session *session, const char *text) {
    fprintf(stderr, "%s%s%s\n", session->dim, text, session->plain);
}

static void add_message(chat_session *session, const char *role, const char *content) {
    Baton__V1__Message *message = NEW(Baton__V1__Message);
    baton__v1__message__init(message);
    message->role = (char *)role;
    message->content = string_copy(content);
    VECTOR_PUSH(&session->history, message);
}

static void forget_messages(chat_session *session, size_t first, size_t count) {
    Baton__V1__Message **messages = session->history.items;
    for (size_t i = first; i < first + count; i++) {
        free(messages[i]->content);
        free(messages[i]);
    }
    session->history.count -= count;
    for (size_t i = first; i < session->history.count; i++) messages[i] = messages[i + count];
}

// The model's text must not steer the terminal.
static void print_visible(FILE *out, const char *text) {
    for (; *text; text++)
        if ((unsigned char)*text >= ' ' || *text == '\n' || *text == '\t') fputc(*text, out);
    fflush(out);
}

static status print_piece(void *context, const ProtobufCMessage *message) {
    chat_turn *turn = context;
    const Baton__V1__GenerateResponse *response = (const Baton__V1__GenerateResponse *)message;
    if (interrupted) return fail(STATUS_CANCELLED, "stopped");
    turn->last_us = clock_now_us();
    turn->tokens += response->n_token_ids;
    if (!turn->first_us) {
        turn->first_us = turn->last_us;
        turn->first_tokens = turn->tokens;
    }
    if (*response->reasoning_content) {
        fputs(turn->session->dim, stderr);
        print_visible(stderr, response->reasoning_content);
        fputs(turn->session->plain, stderr);
        turn->is_reasoning = true;
    }
    if (*response->text && turn->is_reasoning) fputs("\n\n", stderr);
    if (*response->text) turn->is_reasoning = false;
    print_visible(stdout, response->text);
    buffer_append_text(&turn->text, response->text);
    if (response->usage) {
        turn->prompt_tokens = response->usage->prompt_tokens;
        turn->cached_tokens = response->usage->cached_tokens;
        turn->is_cut_off = strcmp(response->finish_reason, "length") == 0;
    }
    return STATUS_OK;
}

static void print_speed(const chat_turn *turn) {
    buffer line = {};
    buffer_format(&line, "[TTFT %.0f ms", (double)(turn->first_us - turn->sent_us) / 1e3);
    if (turn->last_us > turn->first_us)
        buffer_format(
            &line, ", %.1f tokens/s",
            (double)(turn->tokens - turn->first_tokens) * 1e6 / (double)(turn->last_us - turn->first_us));
    buffer_format(&line, ", %zu tokens", turn->tokens);
    if (turn->prompt_tokens)
        buffer_format(&line, ", prompt of %u with %u cached", turn->prompt_tokens, turn->cached_tokens);
    buffer_append_text(&line, turn->is_cut_off ? ", cut off at the limit]" : "]");
    note(turn->session, line.bytes);
    buffer_free(&line);
}

// Asks for the answer to the last message, and makes room in the context if it has to.
static status request_answer(chat_session *session, chat_turn *turn) {
    size_t kept = session->system ? 1 : 0;
    for (;;) {
        session->request.messages = session->history.items;
        session->request.n_messages = session->history.count;
        turn->sent_us = clock_now_us();
        status code = client_call(&session->client, "Generate", &session->request.base, print_piece, turn);
        bool is_too_long =
            code == STATUS_INVALID_ARGUMENT && strstr(status_message(), "maximum context length");
        if (!is_too_long || session->history.count < kept + 3) return code;
        note(session, "[the context is full: forgetting the oldest exchange]");
        forget_messages(session, kept, 2);
    }
}

static status take_turn(chat_session *session, const char *question) {
    add_message(session, "user", question);
    chat_turn turn = {.session = session};
    if (session->is_terminal) catch_interrupt();
    status code = request_answer(session, &turn);
    if (turn.first_us) {
        print_visible(stdout, "\n");
        print_speed(&turn);
        add_message(session, "assistant", turn.text.bytes);
    } else {
        forget_messages(session, session->history.count - 1, 1);
    }
    buffer_free(&turn.text);
    return interrupted ? STATUS_OK : code;
}

// Returns whether the line ends in a backslash, which is left out, as is a script's byte order mark. So are
// NUL bytes, which would end the message.
static bool append_line(buffer *message, const char *line, size_t length) {
    size_t start = strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? strlen(BYTE_ORDER_MARK) : 0;
    while (length > start && (line[length - 1] == '\n' || line[length - 1] == '\r')) length--;
    bool is_continued = length > start && line[length - 1] == '\\';
    for (size_t i = start; i < length - is_continued; i++)
        if (line[i]) buffer_append(message, &line[i], 1);
    return is_continued;
}

// False at the end of input. Ctrl-C gives an empty message.
static bool read_message(const chat_session *session, buffer *message) {
    if (session->is_terminal) {
        catch_interrupt();
        fprintf(stderr, "\n%s> %s", session->bold, session->plain);
    }
    buffer_truncate(message, 0);
    buffer_append_text(message, "");
    char *line = NULL;
    size_t capacity = 0, line_count = 0;
    ssize_t length;
    for (bool goes_on = true; goes_on && (length = getline(&line, &capacity, stdin)) >= 0; line_count++) {
        if (line_count) buffer_append_text(message, "\n");
        bool is_continued = append_line(message, line, (size_t)length);
        goes_on = is_continued || (session->is_terminal &&
                                   poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, PASTE_GAP_MS) > 0);
    }
    free(line);
    if (!interrupted) return line_count > 0;
    clearerr(stdin);
    buffer_truncate(message, 0);
    note(session, " [Ctrl-D leaves]");
    return true;
}

// Whether the message is `word`, give or take white space.
static bool says(const buffer *message, const char *word) {
    const char *rest = message->bytes + strspn(message->bytes, BLANKS);
    if (strncmp(rest, word, strlen(word)) != 0) return false;
    rest += strlen(word);
    return !rest[strspn(rest, BLANKS)];
}

static status converse(chat_session *session) {
    size_t kept = session->history.count;
    buffer message = {};
    status code = STATUS_OK;
    while (code == STATUS_OK && read_message(session, &message) && !says(&message, "/exit")) {
        if (says(&message, "/clear"))
            forget_messages(session, kept, session->history.count - kept);
        else if (says(&message, "/help"))
            note(session, HELP);
        else if (!says(&message, ""))
            code = take_turn(session, message.bytes);
        // A person can try again; a script needs the failure.
        if (code != STATUS_OK && session->is_terminal) {
            fprintf(stderr, "error: %s\n", status_message());
            code = STATUS_OK;
        }
    }
    buffer_free(&message);
    return code;
}

static status greet(void *context, const ProtobufCMessage *message) {
    const chat_session *session = context;
    const Baton__V1__Model *served = (const Baton__V1__Model *)message;
    if (!served->has_chat_template)
        return fail(STATUS_FAILED_PRECONDITION,
                    "%s has no chat template; use `baton generate`, or start the router with --chat-template",
                    served->name);
    if (!session->is_terminal) return STATUS_OK;
    fprintf(stderr, "%s%s%s, with a context of %u tokens\n", session->bold, served->name, session->plain,
            served->max_context);
    note(session, HELP);
    return STATUS_OK;
}

status command_chat(int argc, char **argv) {
    bool has_colour = isatty(STDERR_FILENO) && !getenv("NO_COLOR");
    chat_session session = {
        .request = BATON__V1__GENERATE_REQUEST__INIT,
        .is_terminal = isatty(STDIN_FILENO),
        .dim = has_colour ? "\033[2m" : "",
        .bold = has_colour ? "\033[1m" : "",
        .plain = has_colour ? "\033[0m" : "",
    };
    sampling_options sampling = sampling_options_unset();
    option_group groups[] = {CLIENT_OPTION_GROUPS(&session.client),
                             {sampling_option_table, &sampling},
                             {chat_option_table, &session}};
    command_line command = {
        .usage = "baton chat [OPTIONS]",
        .summary = "Talks with the model, and shows each answer's time to first token and speed. " HELP,
        .groups = groups,
        .group_count = COUNT_OF(groups),
    };
    TRY(options_parse(&command, argc, argv, NULL));
    TRY(sampling_options_apply(&sampling, &session.request));
    Baton__V1__GetModelRequest about = BATON__V1__GET_MODEL_REQUEST__INIT;
    TRY(client_call(&session.client, "GetModel", &about.base, greet, &session));
    if (session.system) add_message(&session, "system", session.system);
    status code = converse(&session);
    forget_messages(&session, 0, session.history.count);
    free((void *)session.history.items);
    return code;
}
