#include "common/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"

file_path path_format(const char *format, ...) {
    file_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

bool file_exists(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode);
}

bool folder_exists(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

status file_create_parents(const char *path) {
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        file_path folder = path_format("%.*s", (int)(slash + 1 - path), path);
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return fail(STATUS_PERMISSION_DENIED, "cannot create the folder %s: %m", folder.text);
    }
    return STATUS_OK;
}

// Opens a new file beside `target`, which is what `path` links to: a rename would replace the link itself.
static status open_draft(const char *path, file_path *target, file_path *draft, FILE **file) {
    struct stat facts;
    if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode))
        return fail(STATUS_INVALID_ARGUMENT, "cannot write %s: it is not a regular file", path);
    TRY(file_create_parents(path));
    if (!realpath(path, target->text)) *target = path_format("%s", path);
    *draft = path_format("%s.%d.%lld", target->text, getpid(), (long long)clock_now_us());
    *file = fopen(draft->text, "wxe");
    return *file ? STATUS_OK : fail(STATUS_PERMISSION_DENIED, "cannot write %s: %m", path);
}

status file_check_replaceable(const char *path) {
    file_path target, draft;
    FILE *file;
    TRY(open_draft(path, &target, &draft, &file));
    fclose(file);
    unlink(draft.text);
    return STATUS_OK;
}

status file_replace(const char *path, const void *bytes, size_t length) {
    file_path target, draft;
    FILE *file;
    TRY(open_draft(path, &target, &draft, &file));
    bool written = fwrite(bytes, 1, length, file) == length;
    if (fclose(file) == 0 && written && rename(draft.text, target.text) == 0) return STATUS_OK;
    status result = fail(STATUS_RESOURCE_EXHAUSTED, "cannot write %s: %m", path);
    unlink(draft.text);
    return result;
}

status file_map(const char *path, file_mapping *out) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return fail(STATUS_NOT_FOUND, "cannot open %s: %m", path);
    off_t length = lseek(file, 0, SEEK_END);
    void *bytes = length ? mmap(NULL, (size_t)length, PROT_READ, MAP_SHARED, file, 0) : NULL;
    status result = bytes == MAP_FAILED ? fail(STATUS_UNAVAILABLE, "cannot map %s: %m", path) : STATUS_OK;
    if (result == STATUS_OK) *out = (file_mapping){bytes, (size_t)length};
    close(file);
    return result;
}

void file_unmap(file_mapping *self) {
    if (self->bytes) munmap((void *)self->bytes, self->length);
    *self = (file_mapping){};
}
