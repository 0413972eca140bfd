// NCCL's sum of BF16, and its gather and all-to-all of bytes, between processes that share memory. A lost
// rank goes unnoticed.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <span>

#include "common/compute/backend.h"
#include "common/compute/formats.h"
#include "tests/emulator/stream.h"

namespace {

struct Room {
    std::atomic<uint32_t> arrivals;
    struct {
        size_t bytes;
        struct {
            size_t offset, bytes;
        } letters[MAX_RANKS];
        uint16_t values[16 << 20];
    } posts[MAX_RANKS];
};

struct Communicator {
    Room *room;
    int rank, ranks;
    uint32_t due;

    void meet() {
        due += ranks;
        for (room->arrivals++; room->arrivals < due;) usleep(200);
    }

    void post(const void *values, size_t bytes) {
        ASSERT(bytes <= sizeof room->posts[rank].values);
        room->posts[rank].bytes = bytes;
        std::memcpy(room->posts[rank].values, values, bytes);
        meet();
        ASSERT(room->posts[0].bytes == bytes);
    }
};

// The sends and receives of one group, by peer.
struct Exchange {
    Communicator *owner;
    std::span<const uint8_t> sent[MAX_RANKS];
    std::span<uint8_t> taken[MAX_RANKS];

    void run() const {
        auto &own = owner->room->posts[owner->rank];
        for (size_t peer = 0, offset = 0; peer < MAX_RANKS; offset += sent[peer++].size()) {
            ASSERT(offset + sent[peer].size() <= sizeof own.values);
            own.letters[peer] = {offset, sent[peer].size()};
            std::ranges::copy(sent[peer], reinterpret_cast<uint8_t *>(own.values) + offset);
        }
        owner->meet();
        for (int peer = 0; peer < owner->ranks; peer++) {
            const auto &post = owner->room->posts[peer];
            auto [offset, bytes] = post.letters[owner->rank];
            ASSERT(bytes == taken[peer].size());
            std::copy_n(reinterpret_cast<const uint8_t *>(post.values) + offset, bytes, taken[peer].begin());
        }
        owner->meet();
    }
};

thread_local Exchange open_group;

}  // namespace

extern "C" {

int ncclGetUniqueId(group_id *out) {
    static int made;
    std::snprintf(reinterpret_cast<char *>(out->bytes), sizeof out->bytes, "/baton-emulator-%d-%d", getpid(),
                  made++);
    return 0;
}

int ncclCommInitRank(Communicator **out, int ranks, group_id id, int rank) {
    const char *name = reinterpret_cast<const char *>(id.bytes);
    int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    ASSERT(file >= 0 && ftruncate(file, sizeof(Room)) == 0);
    void *room = mmap(nullptr, sizeof(Room), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    ASSERT(room != MAP_FAILED);
    close(file);
    *out = new Communicator{static_cast<Room *>(room), rank, ranks, 0};
    (*out)->meet();
    shm_unlink(name);
    return 0;
}

int ncclCommDestroy(Communicator *self) {
    munmap(self->room, sizeof(Room));
    delete self;
    return 0;
}

int ncclCommAbort(Communicator *self) { return ncclCommDestroy(self); }
int ncclCommGetAsyncError(Communicator *, int *error) { return *error = 0; }
const char *ncclGetErrorString(int) { return "failed"; }

int ncclAllReduce(const void *in, uint16_t *out, size_t count, int, int, Communicator *self, cudaStream_t) {
    return emulator::enqueue([=] {
        self->post(in, count * sizeof *out);
        for (size_t i = 0; i < count; i++) {
            float sum = 0;
            for (int rank = 0; rank < self->ranks; rank++)
                sum += bf16_to_float(self->room->posts[rank].values[i]);
            out[i] = bf16_from_float(sum);
        }
        self->meet();
    });
}

int ncclGroupStart() {
    open_group = {};
    return 0;
}

int ncclSend(const uint8_t *in, size_t bytes, int, int peer, Communicator *self, cudaStream_t) {
    open_group.owner = self;
    open_group.sent[peer] = {in, bytes};
    return 0;
}

int ncclRecv(uint8_t *out, size_t bytes, int, int peer, Communicator *, cudaStream_t) {
    open_group.taken[peer] = {out, bytes};
    return 0;
}

int ncclGroupEnd() {
    return emulator::enqueue([group = open_group] { group.run(); });
}

int ncclAllGather(const void *in, uint8_t *out, size_t bytes, int, Communicator *self, cudaStream_t) {
    return emulator::enqueue([=] {
        self->post(in, bytes);
        for (int rank = 0; rank < self->ranks; rank++)
            std::memcpy(out + rank * bytes, self->room->posts[rank].values, bytes);
        self->meet();
    });
}
}
