/* IQ1_S and IQ1_M: eight elements share an 11-bit index into one codebook of -1, 0 and 1. A group, of 32 in
 * IQ1_S and 16 in IQ1_M, has a three-bit scale s.
 *
 *     value = d * (2 * s + 1) * (codeword's element + shift)
 *
 * The shift is 1/8, or -1/8 if its bit is set. IQ1_S has one for each group, and IQ1_M for each codeword. */
#include "../kernels/codebook_decode.h"
#include "../kernels/codebook_encode.h"

typedef struct {
    uint8_t d[2];
    uint8_t qs[32];   /* the low bytes of the indices */
    uint8_t qh[8][2]; /* for each group: four times three high bits, s, and the shift's bit */
} block_iq1_s;
CHECK_LAYOUT(IQ1_S, block_iq1_s);

typedef struct {
    uint8_t qs[32];
    uint8_t qh[16];       /* a nibble for each codeword: three high bits and the shift's bit */
    uint8_t scales[4][2]; /* four times s, and then a nibble of d */
} block_iq1_m;
CHECK_LAYOUT(IQ1_M, block_iq1_m);

/* Decoding */

/* Two codewords with their shifts, in eighths. */
INLINE slice shifted_pair(int first, int second, int first_is_down, int second_is_down) {
    static const uint64_t SHIFTS[2] = {0x0101010101010101, 0xFFFFFFFFFFFFFFFF};
    const slice codewords = {apr_iq1_s_codebook[first], apr_iq1_s_codebook[second]};
    return (slice)((slice_bytes)codewords +
                   (slice_bytes)(slice){SHIFTS[first_is_down], SHIFTS[second_is_down]});
}

INLINE void decode_iq1_s(apr_type type, const void *bytes, float *y) {
    const block_iq1_s *block = bytes;
    const float d = read_d(block->d) * 0.125f;
    for (int j = 0; j < 8; j++) {
        const uint16_t high = read_u16(block->qh[j]);
        UNROLL for (int half = 0; half < 2; half++) {
            const uint8_t *low = block->qs + 4 * j + 2 * half;
            const slice codes =
                shifted_pair(low[0] | bit_field(high, 6 * half, 3) << 8,
                             low[1] | bit_field(high, 6 * half + 3, 3) << 8, high >> 15, high >> 15);
            write_slice(y + 32 * j + 16 * half, codes, odd_multiple(d, high, 12, 3));
        }
    }
}

INLINE uint16_t d_of_iq1_m(const block_iq1_m *block) {
    int bits = 0;
    for (int i = 0; i < 4; i++) bits |= block->scales[i][1] >> 4 << 4 * i;
    return (uint16_t)bits;
}

INLINE void decode_iq1_m(apr_type type, const void *bytes, float *y) {
    const block_iq1_m *block = bytes;
    const float d = read_d(&(uint16_t){d_of_iq1_m(block)}) * 0.125f;
    for (int word = 0; word < 4; word++) UNROLL
        for (int field = 0; field < 4; field++) {
            const int j = 4 * word + field, high = block->qh[j];
            const slice codes = shifted_pair(block->qs[2 * j] | bit_field(high, 0, 3) << 8,
                                             block->qs[2 * j + 1] | bit_field(high, 4, 3) << 8,
                                             bit_field(high, 3, 1), bit_field(high, 7, 1));
            write_slice(y + 16 * j, codes, odd_multiple(d, read_u16(block->scales[word]), 3 * field, 3));
        }
}

static size_t find_invalid_iq1_m(apr_type type, const uint8_t *blocks, size_t count) {
    for (size_t i = 0; i < count; i++)
        if ((d_of_iq1_m((const block_iq1_m *)blocks + i) & 0x7C00) == 0x7C00) return i;
    return count;
}

#if LANES > 1
INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 18, .zero = 9, .group = type == APR_IQ1_S ? 32 : 16};
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    if (type == APR_IQ1_S) {
        const vbytes high = read_bytes(((const block_iq1_s *)bytes)->qh);
        odd_multiples(odd_bytes(high, high) >> 4 & 7, 8, read_d(bytes) * 0.125f, out);
        return;
    }
    /* Each word is repeated four times, and a product moves each copy's field into its high byte. */
    const block_iq1_m *block = bytes;
    const vbytes words = (vbytes)(slice){read_u64(block->scales)},
                 first = {0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3};
    const vhalves shifts = {512, 64, 8, 1, 512, 64, 8, 1};
    const vbytes s = odd_bytes((vbytes)((vhalves)look_up(words, first) * shifts),
                               (vbytes)((vhalves)look_up(words, first + 4) * shifts));
    odd_multiples(s >> 1 & 7, 16, read_d(&(uint16_t){d_of_iq1_m(block)}) * 0.125f, out);
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    static const uint64_t ZEROS[2] = {0x0A0A0A0A0A0A0A0A, 0x0808080808080808}; /* with the shift */
    const block_iq1_s *s = bytes;
    const block_iq1_m *m = bytes;
    const uint32_t high = read_u16(type == APR_IQ1_S ? s->qh[at / 2] : m->qh + at / 2 * 2);
    const uint64_t *codewords[CODES / 8];
    UNROLL for (int i = 0; i < CODES / 8; i++) {
        const int low = (type == APR_IQ1_S ? s->qs : m->qs)[2 * at + i], field = at % 2 * 2 + i;
        codewords[i] =
            &apr_iq1_s_codebook[low | bit_field(high, field * (type == APR_IQ1_S ? 3 : 4), 3) << 8];
    }
    if (type == APR_IQ1_S) return gather_eights(codewords) + (vcodes)((vcode_longs){0} + ZEROS[high >> 15]);
    const vcodes bits = look_up_codes((vcodes)((vcode_words){0} + high), places(at) >> 4),
                 bit = 8 + (places(at) >> 3 & 1) * 120, is_down = (vcodes)((bits & bit) == bit);
    return gather_eights(codewords) + 10 + is_down + is_down;
}
#endif

/* Encoding */

INLINE codebook_format format_of(apr_type type) {
    return (codebook_format){.group_length = type == APR_IQ1_S ? 32 : 16,
                             .highest_s = 7,
                             .unit = 0.125f,
                             .signs = NO_SIGNS,
                             .shift = type == APR_IQ1_S ? GROUP_SHIFT : CODEWORD_SHIFT,
                             .per_rms = 0.75f,
                             .per_peak = 0.24f,
                             .scale_step = 1.065f};
}

INLINE void pack_group(apr_type type, packed_blocks *out, size_t j, const stored_group *group) {
    if (type == APR_IQ1_S) {
        pack_bytes(out, offsetof(block_iq1_s, qs) + 4 * j, low_bytes(group->indices, 4));
        pack_bytes(out, offsetof(block_iq1_s, qh) + 2 * j,
                   high_bits(group->indices, 4, 3) | group->s << 12 | group->signs[0] << 15);
        return;
    }
    pack_bytes(out, offsetof(block_iq1_m, qs) + 2 * j, low_bytes(group->indices, 2));
    pack_bytes(out, offsetof(block_iq1_m, qh) + j,
               high_bits(group->indices, 2, 4) | group->signs[0] << 3 | group->signs[1] << 7);
    pack_bytes(out, offsetof(block_iq1_m, scales) + j / 4 * 2, group->s << (int)(j % 4 * 3));
}

INLINE void pack_d(apr_type type, packed_blocks *out, vuint d) {
    if (type == APR_IQ1_S) pack_bytes(out, offsetof(block_iq1_s, d), d);
    else
        for (int i = 0; i < 4; i++)
            pack_bytes(out, offsetof(block_iq1_m, scales) + 2 * (size_t)i, (d >> 4 * i & 15) << 12);
}

CODEBOOK_DECODER(IQ1_S, decode_iq1_s)
CODEBOOK_DECODER(IQ1_M, decode_iq1_m)
CODEBOOK_ENCODER(IQ1_S)
CODEBOOK_ENCODER(IQ1_M)
INT8_KERNELS(IQ1_S)
INT8_KERNELS(IQ1_M)

const apr_kernels KERNELS(IQ1_S) = {.decode = decode_IQ1_S,
                                    .find_invalid = find_invalid_leading_scale,
                                    .encode = encode_IQ1_S,
                                    USES_IMPORTANCE,
                                    .int8 = INT8_OF(IQ1_S)};
const apr_kernels KERNELS(IQ1_M) = {.decode = decode_IQ1_M,
                                    .find_invalid = find_invalid_iq1_m,
                                    .encode = encode_IQ1_M,
                                    USES_IMPORTANCE,
                                    .int8 = INT8_OF(IQ1_M)};
