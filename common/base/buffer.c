#include "common/base/buffer.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"

static char *make_room(buffer *self, size_t length) {
    self->bytes = memory_reserve(self->bytes, &self->capacity, self->length + length + 1, 1);
    return self->bytes + self->length;
}

void buffer_append(buffer *self, const void *bytes, size_t length) {
    char *end = make_room(self, length);
    if (length) memcpy(end, bytes, length);
    end[length] = '\0';
    self->length += length;
}

void buffer_append_text(buffer *self, const char *text) { buffer_append(self, text, strlen(text)); }

void buffer_format(buffer *self, const char *format, ...) {
    for (size_t room = 64;;) {
        va_list arguments;
        va_start(arguments, format);
        int length = vsnprintf(make_room(self, room), room + 1, format, arguments);
        va_end(arguments);
        ASSERT(length >= 0);
        if ((size_t)length <= room) {
            self->length += (size_t)length;
            return;
        }
        room = (size_t)length;
    }
}

void buffer_truncate(buffer *self, size_t length) {
    ASSERT(length <= self->length);
    self->length = length;
    if (self->bytes) self->bytes[length] = '\0';
}

void buffer_free(buffer *self) {
    free(self->bytes);
    *self = (buffer){};
}

static status read_failure(const char *path) {
    status code = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_FAILED_PRECONDITION;
    return fail(code, "cannot read %s: %s", path, strerror(errno));
}

status buffer_read_text_file(buffer *self, const char *path, size_t limit_bytes) {
    FILE *file = fopen(path, "rbe");
    if (!file) return read_failure(path);
    char block[1 << 16];
    size_t start = self->length, total = 0;
    do {
        size_t length = fread(block, 1, sizeof block, file);
        size_t mark = total == 0 && length >= 3 && memcmp(block, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
        buffer_append(self, block + mark, length - mark);
        total += length;
    } while (total <= limit_bytes && !feof(file) && !ferror(file));
    status result = ferror(file) ? read_failure(path) : STATUS_OK;
    fclose(file);
    if (total > limit_bytes)
        return fail(STATUS_INVALID_ARGUMENT, "%s is larger than the limit of %zu bytes", path, limit_bytes);
    // Callers would take a NUL for the end of the text.
    if (result == STATUS_OK && memchr(self->bytes + start, '\0', self->length - start))
        return fail(STATUS_INVALID_ARGUMENT,
                    "%s holds a NUL byte, as UTF-16 and binary files do; save it as UTF-8 text", path);
    return result;
}
