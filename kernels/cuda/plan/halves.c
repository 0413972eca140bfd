// A model of a layer's time. The constants are fitted on an H100 and an H200.
#include "kernels/cuda/plan/halves.h"

#include <math.h>
#include <stdlib.h>

enum { SM_UNIT = 8 };  // in which Hopper's SMs can be divided

static const double MEMORY_SHARE = 0.87;        // of the peak rate, which attention reaches
static const double SM_KV_BYTES_PER_US = 47e3;  // what attention gets through on one SM
static const double SM_WEIGHTS_PER_US = 5.2e6;  // for one token
static const double UNPACKING_TOKENS = 50;      // what a weight costs before any token meets it
static const double LAYER_LATENCY_US = 22, HANDOVERS_US = 12;
// The two sides share the card's power. Two that are busy throughout take this much longer.
static const double CONTENTION = 0.15;
static const double MARGIN = 1.03;

uint32_t halves_product_sms(uint32_t sm_count, uint32_t division) {
    static const uint32_t percent[HALVES_DIVISIONS] = {62, 56, 50};
    return sm_count * percent[division] / 100 / SM_UNIT * SM_UNIT;
}

static double memory_us(const gpu_traits *gpu, double bytes) {
    return bytes / (MEMORY_SHARE * 1e3 * gpu->bytes_per_ns);
}

static double attention_us(const gpu_traits *gpu, double kv_bytes, uint32_t sms) {
    return fmax(memory_us(gpu, kv_bytes), kv_bytes / (SM_KV_BYTES_PER_US * sms));
}

static double products_us(const halves_load *load, uint32_t tokens, uint32_t sms) {
    return LAYER_LATENCY_US + load->weights * (tokens + UNPACKING_TOKENS) / (SM_WEIGHTS_PER_US * sms);
}

// Neither set of SMs can do two things at once, nor can either half. Each half reads the weights.
static double halved_us(const gpu_traits *gpu, const halves_load *load, uint32_t sms) {
    double attention = 0, products = 0, bytes = 0, longest = 0;
    for (int i = 0; i < 2; i++) {
        double own_attention = attention_us(gpu, load->kv_bytes[i], gpu->sm_count - sms),
               own_products = products_us(load, load->tokens[i], sms);
        attention += own_attention;
        products += own_products;
        bytes += load->kv_bytes[i] + load->weight_bytes;
        longest = fmax(longest, own_attention + own_products);
    }
    longest = fmax(longest, fmax(attention, products));
    longest += CONTENTION * pow(fmin(attention, products), 2) / longest;
    return HANDOVERS_US + fmax(longest, memory_us(gpu, bytes));
}

uint32_t halves_choose(const gpu_traits *gpu, const halves_load *load) {
    if (getenv("DIV")) return (uint32_t)atoi(getenv("DIV"));  // TUNE
    double best_us = (attention_us(gpu, load->kv_bytes[0] + load->kv_bytes[1], gpu->sm_count) +
                      products_us(load, load->tokens[0] + load->tokens[1], gpu->sm_count)) /
                     MARGIN;
    uint32_t best = HALVES_DIVISIONS;
    for (uint32_t division = 0; division < HALVES_DIVISIONS; division++) {
        double us = halved_us(gpu, load, halves_product_sms(gpu->sm_count, division));
        if (us < best_us) best_us = us, best = division;
    }
    return best;
}
