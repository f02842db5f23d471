/* zlib's CRC32 from tables, and the CRC of two runs joined. Polynomials are reflected: bit 31 is x^0. */
#include "crc32.h"

#define POLYNOMIAL 0xEDB88320u
#define ONE 0x80000000u

static uint32_t slices[16][256]; /* [n][byte]: the byte's CRC when n zero bytes follow it */
static uint32_t shifts[64];      /* [n]: x^(8 * 2^n), which moves a CRC past 2^n bytes */
uint64_t apr_crc32_folds[10][2];

static uint32_t times_x(uint32_t value) { return value >> 1 ^ (-(value & 1) & POLYNOMIAL); }

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b)) product ^= -(a >> 31) & b;
    return product;
}

static uint32_t power_of_x(unsigned exponent) {
    return apr_crc32_combine(ONE >> exponent % 8, 0, exponent / 8);
}

void apr_crc32_init(void) {
    shifts[0] = ONE >> 8;
    for (int n = 1; n < 64; n++) shifts[n] = multiply(shifts[n - 1], shifts[n - 1]);
    /* The halves lie 64 bits apart, and a carry-less product of reflected operands is itself worth x^33. */
    for (int n = 4; n < 10; n++) {
        apr_crc32_folds[n][0] = power_of_x((8u << n) + 64 - 33);
        apr_crc32_folds[n][1] = power_of_x((8u << n) - 33);
    }
    for (uint32_t byte = 0; byte < 256; byte++) slices[0][byte] = multiply(shifts[0], byte);
    for (int n = 1; n < 16; n++)
        for (int byte = 0; byte < 256; byte++)
            slices[n][byte] = slices[n - 1][byte] >> 8 ^ slices[0][slices[n - 1][byte] & 255];
}

uint32_t apr_crc32_tables(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 16; size -= 16, data += 16) {
        uint32_t head = read_u32(data) ^ state;
        state = 0;
        UNROLL for (int i = 15; i >= 0; i--)
            state ^= slices[15 - i][i < 4 ? head >> 8 * i & 255 : data[i]];
    }
    for (; size; size--) state = state >> 8 ^ slices[0][(state ^ *data++) & 255];
    return state;
}

uint32_t apr_crc32_combine(uint32_t crc_a, uint32_t crc_b, uint64_t size_b) {
    for (; size_b; size_b &= size_b - 1) crc_a = multiply(shifts[__builtin_ctzll(size_b)], crc_a);
    return crc_a ^ crc_b;
}
