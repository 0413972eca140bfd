// Runs kernels on the host, with a fiber for each thread and one cluster of CTAs at a time.
//
// A chained kernel's first cluster starts as early as a GPU could start it, so a kernel that touches memory
// before its wait finds what it might find there. Copies and matrix instructions finish at once, so a missing
// wait for one of those goes unnoticed.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

namespace emulator {

constexpr uint32_t SM_COUNT = 32, SHARED_BYTES = 227 << 10;
constexpr uint32_t SHARED_BASE = 1024;  // the address of a CTA's dynamic shared memory

struct Launch {
    const char *name;
    dim3 grid, block;
    uint32_t shared_bytes, cluster;
    bool chained;
    std::function<void()> body;
};

struct Barrier {
    uint32_t arrived, generation;
};

struct Warp {
    Barrier barrier;
    uint32_t live;
    uint32_t mail[2][32][8];  // [turn][lane][word]
};

struct Cta {
    uint3 index;
    uint32_t live, votes;
    Barrier barriers[16];
    Warp warps[32];
    alignas(1024) uint8_t shared[SHARED_BYTES];
    int32_t owed_bytes[SHARED_BYTES / 8];  // to the mbarrier at each address
};

struct Cluster;

struct Thread {
    uint3 index;
    const Launch *launch;
    Cluster *cluster;
    Cta *cta;
    Warp *warp;
    uint32_t turn;
    void *stack;
    const uint32_t *awaited;  // it sleeps while this holds `seen`
    uint32_t seen;
    bool ended;
};

// ---- For the host, one thread at a time ----

void start(Launch launch);
void finish_all();

// ---- For a kernel ----

extern Thread *self;

[[noreturn]] void fault(const char *what);
void await_change(const uint32_t &word);
void await_earlier_kernels();
void release_later_kernels();
void meet_cluster();
Cta &cluster_member(uint32_t rank);

// Returns whether this was the last of `count`.
inline bool arrive(Barrier &barrier, uint32_t count) {
    if (++barrier.arrived < count) return false;
    barrier = {0, barrier.generation + 1};
    return true;
}

inline void meet(Barrier &barrier, uint32_t count) {
    if (!arrive(barrier, count)) await_change(barrier.generation);
}

using Mail = const uint32_t (*)[8];

// Shows every lane of the warp the words of the others.
template <class... Words>
Mail exchange(Words... words) {
    if (self->warp->live != 32) fault("a warp exchanges values after some of its lanes have ended");
    auto &mail = self->warp->mail[self->turn ^= 1];
    uint32_t *own = mail[self->index.x % 32];
    ((*own++ = words), ...);
    meet(self->warp->barrier, 32);
    return mail;
}

inline uint8_t *shared_bytes(uint32_t address, uint32_t count, Cta &cta = *self->cta) {
    if (address < SHARED_BASE || address + count > SHARED_BASE + self->launch->shared_bytes)
        fault("shared memory out of bounds");
    return cta.shared + (address - SHARED_BASE);
}

}  // namespace emulator
