// The `baton` program: finds the subcommand and runs it.
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "common/base/log.h"
#include "common/base/numbers.h"
#include "common/base/options.h"

typedef struct {
    const char *name;  // one word, or two for a member of a group such as "bench step"
    status (*run)(int argc, char **argv);
    const char *summary;
} subcommand;

static const subcommand subcommands[] = {
    {"serve", command_serve, "Start a router and workers on this host"},
    {"chat", command_chat, "Talk with the model in the terminal"},
    {"generate", command_generate, "Print the continuation of a prompt"},
    {"status", command_status, "Show a router's workers"},
    {"pull", command_pull, "Download a model into the cache"},
    {"doctor", command_doctor, "Check what makes this host fast"},
    {"worker", command_worker, "Run a worker that has both roles"},
    {"eval", command_eval, "Measure what the number formats cost in quality"},
    {"quantize", command_quantize, "Write a calibrated 4-bit copy of a model"},
    {"plan", command_plan, "Work out how many workers some traffic needs"},
    {"bench serve", command_bench_serve, "Load a server, and report throughput and latency"},
    {"bench step", command_bench_step, "Time the engine's steps on this machine"},
    {"bench transfer", command_bench_transfer, "Measure a KV link between two processes or hosts"},
    {"bench replay", command_bench_replay, "Replay traffic on a simulated cluster"},
    {"version", command_version, "Print the version"},
};

// The rest of `name` after its first word, if that word is `word`; otherwise NULL.
static const char *after_word(const char *name, const char *word) {
    size_t length = strcspn(name, " ");
    if (strlen(word) != length || strncmp(name, word, length) != 0) return NULL;
    return name + length + (name[length] == ' ');
}

// Lists the members of `group`, or every subcommand if it is NULL.
static void print_help(FILE *out, const char *group) {
    fputs("Usage: baton COMMAND [OPTIONS]\n\n", out);
    for (size_t i = 0; i < COUNT_OF(subcommands); i++) {
        if (group && !after_word(subcommands[i].name, group)) continue;
        fprintf(out, "  %-16s%s\n", subcommands[i].name, subcommands[i].summary);
    }
    fputs("\n`baton COMMAND --help` lists a command's options.\n", out);
}

static bool asks_for_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static status dispatch(int argc, char **argv) {
    const char *first = argc > 1 ? argv[1] : "";
    const char *second = argc > 2 ? argv[2] : "";
    if (strcmp(first, "--version") == 0) first = "version";

    const char *group = NULL;
    for (size_t i = 0; i < COUNT_OF(subcommands); i++) {
        const char *rest = after_word(subcommands[i].name, first);
        if (!rest) continue;
        if (!*rest) return subcommands[i].run(argc - 1, argv + 1);
        if (strcmp(rest, second) == 0) return subcommands[i].run(argc - 2, argv + 2);
        group = first;
    }

    const char *unknown = group ? second : first;
    if (asks_for_help(unknown)) {
        print_help(stdout, group);
        return STATUS_OK;
    }
    print_help(stderr, group);
    if (!*unknown) return fail(STATUS_INVALID_ARGUMENT, "name one of the commands above");
    return fail(STATUS_INVALID_ARGUMENT, "unknown command '%s'; name one of those above", unknown);
}

int main(int argc, char **argv) {
    log_configure("baton", LOG_INFO);
    status result = dispatch(argc, argv);
    if (result == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout)))
        result = fail(STATUS_DATA_LOSS, "cannot write all of the standard output; is its disk full?");
    return options_exit_code(result);
}
