#include "cli/serve/settings.h"

#include <ctype.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "router/shell/service.h"

static const option layout_option_table[] = {
    {"prefill", OPTION_COUNT, offsetof(layout_request, wanted[WORKER_PREFILL]), "N", NULL,
     "Prefill workers to start (default 1)"},
    {"decode", OPTION_COUNT, offsetof(layout_request, wanted[WORKER_DECODE]), "N", NULL,
     "Decode workers to start (default 1)"},
    {"combined", OPTION_COUNT, offsetof(layout_request, wanted[WORKER_COMBINED]), "N", NULL,
     "Workers with both roles; a host with one GPU gets one, unless a count is given"},
    {"prefill-tp", OPTION_COUNT, offsetof(layout_request, divisions[WORKER_PREFILL].tp), "N", NULL,
     "--tp for the prefill workers alone"},
    {"decode-tp", OPTION_COUNT, offsetof(layout_request, divisions[WORKER_DECODE].tp), "N", NULL,
     "--tp for the decode workers alone"},
    {"prefill-ep", OPTION_COUNT, offsetof(layout_request, divisions[WORKER_PREFILL].ep), "N", NULL,
     "--ep for the prefill workers alone"},
    {"decode-ep", OPTION_COUNT, offsetof(layout_request, divisions[WORKER_DECODE].ep), "N", NULL,
     "--ep for the decode workers alone"},
    {},
};

static const option metrics_option_table[] = {
    {"metrics", OPTION_TEXT, offsetof(worker_options, metrics), "HOST:PORT", NULL,
     "Serve the router's metrics here, and each worker's on the ports that follow"},
    {},
};

// What serve decides for each child, whatever the environment says.
static const char *const withheld_options[] = {"listen",  "advertise", "net-devices", "gpu",
                                               "weights", "hosts",     "host-index",  "leader"};
// What it reads itself, and gives as flags to the workers that they apply to.
static const char *const divided_options[] = {"tp", "ep", "expert-load"};

// Room for an option of any kind.
typedef union {
    const char *text;
    bool flag;
    uint64_t integer;
    double number;
} option_value;

typedef VECTOR(option) option_list;

static bool is_listed(const option_list *list, const char *name) {
    for (size_t i = 0; i < COUNT_OF(withheld_options); i++)
        if (strcmp(withheld_options[i], name) == 0) return true;
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].name, name) == 0) return true;
    return false;
}

// One table, whose values are an array of option_value. Of options with one name, the first stands for all.
static option_list merge_tables(void) {
    const option *const tables[] = {
        model_option_table,
        decode_model_option_table,
        layout_option_table,
        rank_option_table,
        api_option_table,
        format_option_table,
        device_option_table,
        metrics_option_table,
        router_option_table,
        worker_option_table,
        prefill_option_table,
        decode_option_table,
        router_limit_option_table,
        security_front_option_table,
        security_cluster_option_table,
        log_option_group.options,
    };
    option_list merged = {};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const option *entry = tables[i]; entry->name; entry++) {
            if (is_listed(&merged, entry->name)) continue;
            option copy = *entry;
            copy.offset = merged.count * sizeof(option_value);
            VECTOR_PUSH(&merged, copy);
        }
    }
    VECTOR_PUSH(&merged, (option){});
    return merged;
}

static void set_variable(const char *option_name, const char *value) {
    char *variable = string_format("BATON_%s", option_name);
    for (char *at = variable; *at; at++) *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    if (value)
        setenv(variable, value, true);
    else
        unsetenv(variable);
    free(variable);
}

static status parse(const option_group *groups, size_t group_count, int argc, char **argv) {
    const command_line command = {
        .usage = "baton serve [OPTIONS]",
        .summary = "Serves a model from this host: starts a router and workers, and keeps them running.",
        .groups = groups,
        .group_count = group_count,
    };
    return options_parse(&command, argc, argv, NULL);
}

static status copy_flags_to_environment(option *table, option_value *values, int argc, char **argv) {
    const option_group group = {table, values};
    TRY(parse(&group, 1, argc, argv));

    // The values are valid. A second pass gets them as the user spelled them, and without their defaults.
    for (size_t i = 0; table[i].name; i++) {
        if (table[i].kind == OPTION_FLAG) continue;
        table[i].kind = OPTION_TEXT;
        table[i].fallback = values[i].text = NULL;
    }
    TRY(parse(&group, 1, argc, argv));
    for (size_t i = 0; table[i].name; i++) {
        if (table[i].kind == OPTION_FLAG) values[i].text = values[i].flag ? "true" : "false";
        // An empty variable counts as unset, so `--api-keys-file "$TYPO"` would turn the keys off.
        if (values[i].text && !*values[i].text)
            return fail(STATUS_INVALID_ARGUMENT, "--%s is empty; give it a value, or leave it out",
                        table[i].name);
        set_variable(table[i].name, values[i].text);
    }
    for (size_t i = 0; i < COUNT_OF(withheld_options); i++) set_variable(withheld_options[i], NULL);
    return STATUS_OK;
}

status serve_settings_parse(int argc, char **argv, serve_settings *out) {
    option_list merged = merge_tables();
    option_value *values = NEW_ARRAY(option_value, merged.count);
    status result = copy_flags_to_environment(merged.items, values, argc, argv);
    free(values);
    free(merged.items);
    TRY(result);

    *out = (serve_settings){};
    worker_options *worker = &out->worker;
    const option_group groups[] = {
        {layout_option_table, &out->layout},
        {model_option_table, &worker->model},
        {decode_model_option_table, &worker->model},
        {rank_option_table, &worker->ranks},
        {format_option_table, &worker->formats},
        {device_option_table, &worker->device},
        {worker_option_table, worker},
        {metrics_option_table, worker},
        {security_front_option_table, &worker->security},
        log_option_group,
    };
    TRY(parse(groups, COUNT_OF(groups), 1, argv));
    for (size_t i = 0; i < COUNT_OF(divided_options); i++) set_variable(divided_options[i], NULL);
    out->layout.divisions[WORKER_COMBINED] = (layout_division){worker->ranks.tp, worker->ranks.ep};
    return worker->metrics ? address_parse(worker->metrics, &out->metrics) : STATUS_OK;
}
