#include "common/base/options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/numbers.h"

enum { NAME_BYTES = 64 };

// Tells the STATUS_CANCELLED of --help from that of a call which a server or a proxy cancelled.
static bool has_printed_help;

static void variable_name(const option *entry, char name[NAME_BYTES]) {
    snprintf(name, NAME_BYTES, "BATON_%s", entry->name);
    for (char *at = name; *at; at++) *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
}

static int choice_index(const char *choices, const char *text) {
    for (int index = 0;; index++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(text) && strncasecmp(choices, text, length) == 0) return index;
        if (!choices[length]) return -1;
        choices += length + 1;
    }
}

static bool parse_integer(const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && !*end && errno == 0;
}

static bool parse_bytes(const char *text, uint64_t *bytes) {
    char *suffix;
    double value = strtod(text, &suffix);
    if (suffix == text) return false;
    if (*suffix == ' ') suffix++;
    const char *units = "KMGT", *unit = *suffix ? strchr(units, toupper((unsigned char)*suffix)) : NULL;
    int spelling = choice_index(unit ? "B||i|iB" : "B|", unit ? suffix + 1 : suffix);
    if (unit) value *= pow(spelling == 0 ? 1000 : 1024, (double)(unit - units + 1));
    if (spelling < 0 || !(value >= 0 && value < 0x1p63)) return false;
    *bytes = (uint64_t)value;
    return true;
}

// Returns NULL, or what the value should have been.
static const char *store(const option *entry, void *field, const char *text) {
    int64_t integer;
    int index;
    char *end;
    switch (entry->kind) {
        case OPTION_TEXT: *(const char **)field = text; return NULL;
        case OPTION_FLAG:
            index = choice_index("false|true|0|1|no|yes", text);
            *(bool *)field = index % 2 == 1;
            return index >= 0 ? NULL : "true or false";
        case OPTION_COUNT:
            if (!parse_integer(text, &integer) || integer < 0 || integer > UINT32_MAX)
                return "a whole number from 0 to 4294967295";
            *(uint32_t *)field = (uint32_t)integer;
            return NULL;
        case OPTION_INTEGER: return parse_integer(text, field) ? NULL : "a whole number";
        case OPTION_NUMBER:
            *(double *)field = strtod(text, &end);
            return end != text && !*end && isfinite(*(double *)field) ? NULL : "a number";
        case OPTION_BYTES: return parse_bytes(text, field) ? NULL : "a size such as 512MiB or 4GB";
        case OPTION_CHOICE:
            *(int *)field = choice_index(entry->value_name, text);
            return *(int *)field >= 0 ? NULL : entry->value_name;
    }
    return NULL;
}

// `source` is the flag or the variable that the user wrote.
static status assign(const option *entry, void *values, const char *text, const char *source) {
    const char *wanted = store(entry, (char *)values + entry->offset, text);
    if (!wanted) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "%.*s takes %s, not \"%s\"", (int)strcspn(source, "="), source,
                wanted, text);
}

static status assign_defaults(const option_group *group) {
    for (const option *entry = group->options; entry->name; entry++) {
        char variable[NAME_BYTES];
        variable_name(entry, variable);
        const char *text = getenv(variable);
        if (!text || !*text) text = entry->fallback;
        if (text) TRY(assign(entry, group->values, text, variable));
    }
    return STATUS_OK;
}

static void print_help(const command_line *command) {
    printf("Usage: %s\n\n%s\n\nOptions (--some-name can also be set as BATON_SOME_NAME):\n", command->usage,
           command->summary);
    for (size_t i = 0; i < command->group_count; i++) {
        for (const option *entry = command->groups[i].options; entry->name; entry++) {
            int width = printf("  --%s %s", entry->name, entry->value_name ? entry->value_name : "");
            printf("%*s%s", MAX(2, 38 - width), "", entry->help);
            if (entry->fallback && entry->kind != OPTION_FLAG) printf(" (default %s)", entry->fallback);
            putchar('\n');
        }
    }
}

// Takes the flag at argv[*at], and its value.
static status take_flag(const command_line *command, int argc, char **argv, int *at) {
    const char *flag = argv[*at], *name = flag + 2;
    size_t length = strcspn(name, "=");
    for (size_t i = 0; i < command->group_count; i++) {
        void *values = command->groups[i].values;
        for (const option *entry = command->groups[i].options; entry->name; entry++) {
            if (strlen(entry->name) != length || strncmp(entry->name, name, length) != 0) continue;
            if (name[length]) return assign(entry, values, name + length + 1, flag);
            if (entry->kind == OPTION_FLAG) return assign(entry, values, "true", flag);
            if (++*at == argc) return fail(STATUS_INVALID_ARGUMENT, "%s needs a value", flag);
            return assign(entry, values, argv[*at], flag);
        }
    }
    return fail(STATUS_INVALID_ARGUMENT, "unknown option --%.*s; --help lists the options", (int)length,
                name);
}

status options_parse(const command_line *command, int argc, char **argv, size_t *operand_count) {
    for (size_t i = 0; i < command->group_count; i++) TRY(assign_defaults(&command->groups[i]));
    size_t operands = 0;
    bool flags_ended = false;
    for (int at = 1; at < argc; at++) {
        if (!flags_ended && (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0)) {
            print_help(command);
            has_printed_help = true;
            return STATUS_CANCELLED;
        }
        if (flags_ended || strncmp(argv[at], "--", 2) != 0) {
            if (operands == command->max_operands)
                return fail(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"; usage: %s", argv[at],
                            command->usage);
            argv[operands++] = argv[at];
        } else if (argv[at][2]) {
            TRY(take_flag(command, argc, argv, &at));
        } else {
            flags_ended = true;
        }
    }
    if (operand_count) *operand_count = operands;
    return STATUS_OK;
}

status options_check_ranges(const option_range *ranges, size_t count) {
    for (const option_range *each = ranges; each < ranges + count; each++) {
        if (each->value >= each->least && each->value <= each->most) continue;
        return fail(STATUS_INVALID_ARGUMENT, "--%s is %.10g, but must be from %.10g to %.10g", each->name,
                    each->value, each->least, each->most);
    }
    return STATUS_OK;
}

int options_exit_code(status result) {
    if (result == STATUS_OK || has_printed_help) return EXIT_SUCCESS;
    log_error("%s", status_message());
    return EXIT_FAILURE;
}
