#include "common/ranks/seat.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/base/address.h"
#include "common/base/log.h"
#include "common/base/parallel.h"

#define FIELD(name) offsetof(rank_options, name)

const option rank_option_table[] = {
    {"tp", OPTION_COUNT, FIELD(tp), "N", NULL, "Divide each layer among N ranks, a process for each GPU"},
    {"ep", OPTION_COUNT, FIELD(ep), "N", NULL, "As --tp, but with each expert whole on one of the N ranks"},
    {"expert-load", OPTION_TEXT, FIELD(expert_load), "FILE", NULL,
     "With --ep, a saved scrape of /metrics: experts are placed so that its load would be even"},
    {"rank-timeout", OPTION_NUMBER, FIELD(timeout_s), "SECONDS", "30",
     "The worker exits when one rank has waited this long for another"},
    {},
};

const option rank_host_option_table[] = {
    {"hosts", OPTION_COUNT, FIELD(hosts), "N", "1", "Hosts that the ranks are spread over; run this on each"},
    {"host-index", OPTION_COUNT, FIELD(host_index), "INDEX", "0",
     "Which of them this is; 0 serves the routers"},
    {"leader", OPTION_TEXT, FIELD(leader), "HOST:PORT", NULL,
     "Where the others reach host 0, which listens on this port at the host of --listen"},
    {},
};

status rank_count_choose(const char *prefix, uint32_t tp, uint32_t ep, uint32_t *ranks) {
    if (tp > 1 && ep > 1) {
        return fail(STATUS_INVALID_ARGUMENT, "--%sep divides attention as --%stp does; give only one of them",
                    prefix, prefix);
    }
    *ranks = MAX(MAX(tp, ep), 1);
    if (*ranks <= MAX_RANKS) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT, "--%s%s is %u, but a worker has at most %d ranks", prefix,
                ep > 1 ? "ep" : "tp", *ranks, MAX_RANKS);
}

static status check_hosts(const rank_options *options, uint32_t ranks) {
    if (options->hosts == 0 || ranks % options->hosts != 0) {
        return fail(STATUS_INVALID_ARGUMENT,
                    "%u hosts cannot have equal shares of %u ranks; make --tp or --ep a multiple of --hosts",
                    options->hosts, ranks);
    }
    if (options->host_index >= options->hosts) {
        return fail(STATUS_INVALID_ARGUMENT, "--host-index is %u, but with --hosts %u must be from 0 to %u",
                    options->host_index, options->hosts, options->hosts - 1);
    }
    if (options->hosts == 1) return STATUS_OK;
    network_address leader = {};
    if (options->leader) TRY(address_parse(options->leader, &leader));
    if (leader.port != 0) return STATUS_OK;
    return fail(STATUS_INVALID_ARGUMENT,
                "with --hosts, give --leader the name of host 0 and a free port on it");
}

status seat_find(const rank_options *options, rank_seat *out) {
    *out = (rank_seat){.spread_experts = options->ep > 1, .inherited_socket = -1};
    TRY(rank_count_choose("", options->tp, options->ep, &out->ranks));
    TRY(options_check_ranges(&(option_range){"rank-timeout", options->timeout_s, 1, 86400}, 1));
    TRY(check_hosts(options, out->ranks));
    if (options->expert_load && !out->spread_experts)
        return fail(STATUS_INVALID_ARGUMENT, "--expert-load places experts on ranks, so it needs --ep");
    out->local_ranks = out->ranks / options->hosts;
    char *inherited = getenv(SEAT_VARIABLE);
    if (inherited) {
        out->local_rank = (uint32_t)strtoul(inherited, &inherited, 10);
        if (*inherited != ':' || out->local_rank >= out->local_ranks)
            return fail(STATUS_INVALID_ARGUMENT,
                        "a worker sets " SEAT_VARIABLE " for its own ranks; unset it");
        out->inherited_socket = (int)strtol(inherited + 1, NULL, 10);
    }
    out->rank = (options->host_index * out->local_ranks) + out->local_rank;
    return STATUS_OK;
}

static void configure_nccl(const rank_seat *self, const rank_options *options, bool shares_gpu,
                           bool both_roles) {
    network_address leader;
    bool one_machine = options->hosts == 1 ||
                       (address_parse(options->leader, &leader) == STATUS_OK && address_is_loopback(&leader));
    setenv("NCCL_RAS_ENABLE", "0", false);  // a listener that nothing here uses
    // Each role has a communicator, and two can deadlock unless every rank runs their calls in one order.
    if (both_roles) setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", false);
    if (one_machine) {
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
        setenv("NCCL_IB_DISABLE", "1", false);
    }
    char sms[16];
    snprintf(sms, sizeof sms, "%d", COLLECTIVE_SMS);
    setenv("NCCL_MAX_CTAS", sms, false);
    // NCCL refuses two ranks on one GPU unless it believes that they are on different hosts.
    if (shares_gpu || (one_machine && options->hosts > 1)) {
        char name[32];
        snprintf(name, sizeof name, "baton-rank-%u", self->rank);
        setenv("NCCL_HOSTID", name, true);
    }
}

void seat_claim_device(const rank_seat *self, const rank_options *options, uint32_t gpu_count,
                       bool both_roles, device_options *place, double *memory_share) {
    if (self->ranks == 1) return;
    uint32_t sharers = DIVIDE_UP(self->local_ranks, MAX(gpu_count, 1));
    if (sharers > 1 && *memory_share == 0) *memory_share = SHARED_MEMORY_FRACTION / sharers;
    if (place->threads == 0) place->threads = MAX((uint32_t)parallel_core_count() / self->local_ranks, 1);
    if (gpu_count == 0) return;
    if (self->local_rank > 0) place->index = (place->index + self->local_rank) % gpu_count;
    if (self->local_rank == 0 && sharers > 1) {
        log_warning("%u ranks share this host's %u GPUs, which is slow and suits only tests",
                    self->local_ranks, gpu_count);
    }
    configure_nccl(self, options, sharers > 1, both_roles);
}
