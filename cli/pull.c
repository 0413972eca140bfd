// `baton pull`: downloads a model into the cache.
#include <stdio.h>

#include "cli/commands.h"
#include "common/base/numbers.h"
#include "common/model/model.h"
#include "common/text/tokenizer.h"

// Opening a model only takes its tokenizer's digest, whereas a router must be able to use it.
static status check_tokenizer(const model *pulled) {
    if (!pulled->has_tokenizer) return STATUS_OK;
    tokenizer *loaded;
    TRY(tokenizer_load(pulled->folder, &loaded));
    tokenizer_free(loaded);
    return STATUS_OK;
}

status command_pull(int argc, char **argv) {
    model_options options = {};
    const option_group groups[] = {{model_option_table, &options}};
    const command_line command = {
        .usage = "baton pull [OPTIONS] [NAME[@REV]]",
        .summary =
            "Downloads a model into the Hugging Face cache, checks that it can be served, and prints its "
            "folder.",
        .groups = groups,
        .group_count = COUNT_OF(groups),
        .max_operands = 1,
    };
    size_t operand_count;
    TRY(options_parse(&command, argc, argv, &operand_count));
    if (operand_count) options.name = argv[0];

    model *pulled;
    TRY(model_open(&options, MODEL_WEIGHTS_ON_DISK, &pulled));
    status result = check_tokenizer(pulled);
    if (result == STATUS_OK && pulled->folder) puts(pulled->folder);
    model_close(pulled);
    return result;
}
