#include "kernels/cuda/host/step_upload.h"

#include <string.h>

enum { ALIGNMENT = 16 };

static uint32_t mask_words(const device_model *model) { return DIVIDE_UP(model->shape.vocabulary, 32); }

size_t step_upload_capacity(const device_model *model, const gpu_traits *gpu) {
    const step_limits *limits = &model->limits;
    size_t cursors = (size_t)gpu->sm_count * ATTENTION_MAX_CTAS_PER_SM + 1;
    size_t plan_bytes =
        limits->tokens * (sizeof(query_tile) + model->shape.kv.kv_heads) + cursors * sizeof(attention_cursor);
    size_t pages = (size_t)limits->sequences * DIVIDE_UP(limits->context, PAGE_TOKENS);
    size_t padding = ALIGNMENT * sizeof(step_data) / sizeof(void *);
    return sizeof(step_data) + limits->tokens * sizeof(step_token) + pages * sizeof(uint32_t) +
           limits->sequences * sizeof(relayed_sequence) +
           limits->outputs * (sizeof(step_output) + mask_words(model) * sizeof(uint32_t)) +
           model->window_count * plan_bytes + padding;
}

step_shape step_measure(const device_model *model, const step *batch) {
    step_shape shape = {.regime = attention_choose_regime(batch, model_group(model))};
    for (const step_sequence *sequence = batch->sequences;
         sequence < batch->sequences + batch->sequence_count; sequence++) {
        ASSERT(sequence->output_count <= sequence->token_count);
        ASSERT(sequence->start + sequence->token_count <= model->limits.context);
        ASSERT(!model->limits.outputs || sequence->slot < model->limits.sequences);
        ASSERT(sequence->unverified <= MIN(sequence->start, MAX_DRAFTS));
        shape.tokens += sequence->token_count;
        shape.outputs += sequence->output_count;
        shape.pages += sequence_page_count(sequence);
    }
    ASSERT(batch->sequence_count <= model->limits.sequences);
    ASSERT(shape.tokens <= model->limits.tokens && shape.outputs <= model->limits.outputs);
    return shape;
}

static void write_tokens(const step *batch, step_token *tokens) {
    for (const step_sequence *sequence = batch->sequences;
         sequence < batch->sequences + batch->sequence_count; sequence++) {
        for (uint32_t i = 0; i < sequence->token_count; i++) {
            uint32_t position = sequence->start + i;
            *tokens++ = (step_token){.id = sequence->tokens[i],
                                     .position = position,
                                     .page = sequence->pages[position / PAGE_TOKENS],
                                     .slot = sequence->slot};
        }
    }
}

// Returns the number of masks.
static uint32_t write_outputs(const step *batch, uint32_t words, step_output *outputs, uint32_t *masks) {
    uint32_t end_token = 0, mask_count = 0;
    for (const step_sequence *sequence = batch->sequences;
         sequence < batch->sequences + batch->sequence_count; sequence++) {
        end_token += sequence->token_count;
        if (sequence->masks)
            memcpy(masks + (size_t)mask_count * words, sequence->masks,
                   sizeof *masks * sequence->output_count * words);
        for (uint32_t i = 0; i < sequence->output_count; i++)
            *outputs++ = (step_output){.token = end_token - sequence->output_count + i,
                                       .forced = sequence->forced ? sequence->forced[i] : -1,
                                       .mask = sequence->masks ? (int32_t)mask_count++ : -1,
                                       .later_rows = sequence->output_count - 1 - i};
    }
    return mask_count;
}

static size_t write_pages(const step *batch, uint32_t *pages) {
    size_t count = 0;
    for (const step_sequence *sequence = batch->sequences;
         sequence < batch->sequences + batch->sequence_count; sequence++) {
        memcpy(pages + count, sequence->pages, sequence_page_count(sequence) * sizeof *pages);
        count += sequence_page_count(sequence);
    }
    return count;
}

// Returns how many there are.
static uint32_t write_relayed(const step *batch, relayed_sequence *relayed) {
    uint32_t count = 0, tokens = 0, outputs = 0, pages = 0;
    for (const step_sequence *sequence = batch->sequences;
         sequence < batch->sequences + batch->sequence_count; sequence++) {
        if (sequence->unverified > 0 || sequence_takes_from_partner(sequence))
            relayed[count++] = (relayed_sequence){.first_token = tokens,
                                                  .token_count = sequence->token_count,
                                                  .first_output = outputs,
                                                  .output_count = sequence->output_count,
                                                  .page_table = pages,
                                                  .unverified = sequence->unverified,
                                                  .partner_slot = sequence->partner_slot};
        tokens += sequence->token_count;
        outputs += sequence->output_count;
        pages += sequence_page_count(sequence);
    }
    return count;
}

// Where a part of the upload will be on the device.
static void *landed(const device_model *model, const arena *upload, const void *part) {
    return (uint8_t *)model->step + ((const uint8_t *)part - upload->base);
}

static attention_plan write_plan(const device_model *model, const attention_setup *setup, const step *batch,
                                 uint32_t tokens, arena *upload) {
    attention_plan_arrays arrays;
    arrays.cursors = ARENA_ARRAY(upload, attention_cursor, setup->ctas + 1);
    arrays.tiles = ARENA_ARRAY(upload, query_tile, attention_tile_count(setup, batch));
    arrays.split_counts = ARENA_ARRAY(upload, uint8_t, tokens * setup->kv_heads);
    uint32_t busy_ctas = attention_make_plan(setup, batch, &arrays);
    return (attention_plan){.busy_ctas = busy_ctas,
                            .tiles = landed(model, upload, arrays.tiles),
                            .cursors = landed(model, upload, arrays.cursors),
                            .split_counts = landed(model, upload, arrays.split_counts)};
}

size_t step_write(const device_model *model, const gpu_traits *gpu, const step *batch,
                  const step_shape *shape, const step_buffers *buffers, relay_arguments *amendments) {
    arena upload = {.base = buffers->upload, .alignment = ALIGNMENT};
    step_data *header = ARENA_ARRAY(&upload, step_data, 1);
    step_token *tokens = ARENA_ARRAY(&upload, step_token, shape->tokens);
    step_output *outputs = ARENA_ARRAY(&upload, step_output, shape->outputs);
    *header = (step_data){.token_count = shape->tokens,
                          .output_count = shape->outputs,
                          .tokens = landed(model, &upload, tokens),
                          .outputs = landed(model, &upload, outputs),
                          .drawn = buffers->drawn,
                          .logprobs = buffers->logprobs};
    write_tokens(batch, tokens);
    amendments->tokens = landed(model, &upload, tokens);
    amendments->fed = buffers->fed;
    for (uint32_t i = 0; i < model->window_count; i++) {
        attention_setup setup = model_attention_setup(model, gpu, model->windows[i], shape->regime);
        header->plans[i] = write_plan(model, &setup, batch, shape->tokens, &upload);
        amendments->tiles[i] = (query_tile *)header->plans[i].tiles;
        amendments->tile_counts[i] = attention_tile_count(&setup, batch);
    }
    // These three are measured by writing them.
    relayed_sequence *relayed = arena_take(&upload, 0);
    amendments->sequences = landed(model, &upload, relayed);
    amendments->sequence_count = write_relayed(batch, relayed);
    upload.used += amendments->sequence_count * sizeof *relayed;
    uint32_t *pages = arena_take(&upload, 0);
    amendments->pages = header->pages = landed(model, &upload, pages);
    upload.used += write_pages(batch, pages) * sizeof *pages;
    uint32_t *masks = arena_take(&upload, 0);
    header->masks = landed(model, &upload, masks);
    upload.used +=
        sizeof *masks * write_outputs(batch, mask_words(model), outputs, masks) * mask_words(model);
    ASSERT(upload.used <= model->step_bytes);
    return upload.used;
}
