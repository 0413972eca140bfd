#include "common/security/watched_files.h"

#include <string.h>

#include "common/base/log.h"

enum { FILE_LIMIT_BYTES = 4 << 20 };

static status read_text(const char *path, buffer *texts) {
    TRY(buffer_read_text_file(texts, path, FILE_LIMIT_BYTES));
    buffer_append(texts, "", 1);
    return STATUS_OK;
}

static status read_texts(const watched_files *self, buffer *texts) {
    status result = STATUS_OK;
    for (size_t i = 0; result == STATUS_OK && i < WATCHED_FILES_LIMIT && self->paths[i]; i++)
        result = read_text(self->paths[i], texts);
    if (result != STATUS_OK) buffer_append_text(texts, status_message());
    return result;
}

static status apply(watched_files *self) {
    const char *texts[WATCHED_FILES_LIMIT] = {self->applied.bytes};
    for (size_t i = 1; i < WATCHED_FILES_LIMIT && self->paths[i]; i++)
        texts[i] = strchr(texts[i - 1], '\0') + 1;
    status result = self->apply(self->context, texts);
    return result == STATUS_OK ? result : fail(result, "%s: %s", self->paths[0], status_message());
}

static bool is_same(const buffer *left, const buffer *right) {
    return left->length == right->length && memcmp(left->bytes, right->bytes, left->length) == 0;
}

status watched_files_load(watched_files *self) {
    if (!self->paths[0]) return STATUS_OK;
    TRY(read_texts(self, &self->applied));
    return apply(self);
}

void watched_files_poll(watched_files *self) {
    if (!self->paths[0]) return;
    buffer texts = {};
    status result = read_texts(self, &texts);
    bool is_due = is_same(&texts, &self->seen) && !is_same(&texts, &self->applied);
    buffer *target = is_due ? &self->applied : &self->seen;
    buffer_free(target);
    *target = texts;
    if (!is_due) return;
    if (result == STATUS_OK && apply(self) == STATUS_OK)
        log_info("reloaded %s", self->paths[0]);
    else
        log_error("%s; what was loaded before stays in use", status_message());
}

void watched_files_free(watched_files *self) {
    buffer_free(&self->applied);
    buffer_free(&self->seen);
}
