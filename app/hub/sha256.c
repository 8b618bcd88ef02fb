#include "app/hub/sha256.h"

#include <stdio.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "base/sizes.h"

/* The fractions of the square roots of the first 8 primes, and the cube roots of the first 64. */
static const uint32_t first_state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                        0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, unsigned bits) {
    return word >> bits | word << (32 - bits);
}

static uint32_t big_endian(const uint8_t *bytes) {
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}

static void absorb(uint32_t state[8], const uint8_t block[HUB_SHA256_BLOCK]) {
    uint32_t w[64];
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    /* Unrolled, the shift of a to h is only a renaming of registers. */
#pragma GCC unroll 64
    for (size_t t = 0; t < 64; t++) {
        if (t < 16) {
            w[t] = big_endian(block + 4 * t);
        } else {
            uint32_t x = w[t - 15], y = w[t - 2];
            w[t] = w[t - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[t - 7] +
                   (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        uint32_t choice = g ^ (e & (f ^ g));
        uint32_t majority = b ^ ((a ^ b) & (b ^ c));
        uint32_t first =
            h + round_constants[t] + w[t] + choice + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25));
        uint32_t second = majority + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22));
        h = g, g = f, f = e, e = d + first;
        d = c, c = b, b = a, a = first + second;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

#ifdef __x86_64__
/* Plain C is slower than a fast network. These instructions do two rounds at a time, on a state
 * split as (a, b, e, f) and (c, d, g, h); each w holds four words of the schedule. */
__attribute__((target("sha,ssse3"))) static void
absorb_with_instructions(uint32_t state[8], const uint8_t block[HUB_SHA256_BLOCK]) {
    const __m128i byte_swap = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i low = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i *)state), 0xb1);
    __m128i high = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i *)state + 1), 0xb1);
    const __m128i old_abef = _mm_unpacklo_epi64(high, low);
    const __m128i old_cdgh = _mm_unpackhi_epi64(high, low);
    __m128i abef = old_abef, cdgh = old_cdgh, w[16];
#pragma GCC unroll 16
    for (size_t t = 0; t < 16; t++) {
        if (t < 4) {
            w[t] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)block + t), byte_swap);
        } else {
            __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[t - 4], w[t - 3]),
                                        _mm_alignr_epi8(w[t - 1], w[t - 2], 4));
            w[t] = _mm_sha256msg2_epu32(sum, w[t - 1]);
        }
        __m128i words = _mm_add_epi32(w[t], _mm_loadu_si128((const __m128i *)round_constants + t));
        cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
        abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
    }
    abef = _mm_shuffle_epi32(_mm_add_epi32(abef, old_abef), 0xb1);
    cdgh = _mm_shuffle_epi32(_mm_add_epi32(cdgh, old_cdgh), 0xb1);
    _mm_storeu_si128((__m128i *)state, _mm_unpackhi_epi64(abef, cdgh));
    _mm_storeu_si128((__m128i *)state + 1, _mm_unpacklo_epi64(abef, cdgh));
}
#endif

static hub_sha256_step *fastest_step(void) {
#ifdef __x86_64__
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA))
        return absorb_with_instructions;
#endif
    return absorb;
}

void hub_sha256_start(hub_sha256 *hash) {
    *hash = (hub_sha256){.step = fastest_step()};
    memcpy(hash->state, first_state, sizeof first_state);
}

void hub_sha256_add(hub_sha256 *hash, const void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        size_t held = hash->length % HUB_SHA256_BLOCK;
        size_t taken = size_min(count - done, HUB_SHA256_BLOCK - held);
        const uint8_t *next = (const uint8_t *)bytes + done;
        if (taken == HUB_SHA256_BLOCK) {
            hash->step(hash->state, next);
        } else {
            /* The rare block that comes in pieces takes the plain way, which keeps that tested. */
            memcpy(hash->block + held, next, taken);
            if (held + taken == HUB_SHA256_BLOCK)
                absorb(hash->state, hash->block);
        }
        hash->length += taken;
        done += taken;
    }
}

void hub_sha256_finish(hub_sha256 *hash, char digest[HUB_SHA256_TEXT]) {
    uint64_t bits = hash->length * 8;
    hub_sha256_add(hash, "\x80", 1);
    while (hash->length % HUB_SHA256_BLOCK != HUB_SHA256_BLOCK - sizeof bits)
        hub_sha256_add(hash, "", 1);
    for (int shift = 56; shift >= 0; shift -= 8)
        hub_sha256_add(hash, &(uint8_t){(uint8_t)(bits >> shift)}, 1);
    for (size_t i = 0; i < COUNT_OF(hash->state); i++)
        snprintf(digest + 8 * i, 9, "%08x", hash->state[i]);
}
