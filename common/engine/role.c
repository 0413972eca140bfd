#include "common/engine/role.h"

status role_launch(engine_role *self, const step *batch) {
    step_meter_launch(&self->meter, batch, self->engine->now_us);
    return self->engine->options.backend->launch(self->executor, batch);
}

static bool can_destroy(const attempt *target) {
    return attempt_has_ended(target) && !handoff_is_busy(&target->inbound) &&
           !handoff_is_busy(&target->outbound) && !target->owner->class->is_busy(target);
}

void role_sweep(engine_role *self) {
    size_t kept = 0;
    for (size_t i = 0; i < self->attempts.count; i++) {
        attempt *each = self->attempts.items[i];
        if (can_destroy(each)) {
            attempt_destroy(each);
            self->engine->needs_turn = true;  // the other role may be waiting for these pages
        } else {
            self->attempts.items[kept++] = each;
        }
    }
    self->attempts.count = kept;
}

void role_wake_at(engine_role *self, int64_t time_us) {
    self->engine->next_us = MIN(self->engine->next_us, time_us);
}

void role_publish(const attempt *source, uint32_t first, uint32_t end) {
    const engine *home = source->owner->engine;
    bool saves = home->host && source->owner->class->kind == ROLE_PREFILL;
    for (uint32_t i = first; i < end; i++) page_pool_publish(home->pool, source->pages[i], &source->keys[i]);
    // Backwards, so that the host tier too evicts a prefix from its end.
    for (uint32_t i = end; saves && i-- > first;)
        host_tier_save(home->host, source->pages[i], &source->keys[i]);
}
