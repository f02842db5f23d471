/* IQ3_XXS and IQ3_S: four elements share an index of 8 or 9 bits into a codebook of magnitudes. A group of 32
 * has a four-bit scale s.
 *
 *     value = d * (2 * s + 1) * sign * codeword's element,    and a quarter of that in IQ3_XXS
 *
 * IQ3_S stores every sign. IQ3_XXS stores seven of each eight, and the last makes the negative ones even. */
#include "../kernels/codebook_decode.h"
#include "../kernels/codebook_encode.h"

typedef struct {
    uint8_t d[2];
    uint8_t qs[64]; /* the indices */
    uint8_t signs_and_s[8][4];
} block_iq3_xxs;
CHECK_LAYOUT(IQ3_XXS, block_iq3_xxs);

typedef struct {
    uint8_t d[2];
    uint8_t qs[64]; /* the low bytes of the indices */
    uint8_t qh[8];  /* a high bit for each */
    uint8_t signs[32];
    uint8_t scales[4]; /* a nibble for each group */
} block_iq3_s;
CHECK_LAYOUT(IQ3_S, block_iq3_s);

/* Decoding */

/* Bit i of `high` is the ninth bit of index i. */
INLINE slice four_codewords(const uint32_t *codebook, const uint8_t *low, uint32_t high) {
    typedef uint32_t four __attribute__((vector_size(16)));
    return (slice)(four){codebook[low[0] | (high << 8 & 256)], codebook[low[1] | (high << 7 & 256)],
                         codebook[low[2] | (high << 6 & 256)], codebook[low[3] | (high << 5 & 256)]};
}

INLINE void decode_iq3_xxs(apr_type type, const void *bytes, float *y) {
    const block_iq3_xxs *block = bytes;
    const float d = read_d(block->d) * 0.25f;
    for (int j = 0; j < 8; j++) {
        const uint32_t word = read_u32(block->signs_and_s[j]);
        UNROLL for (int half = 0; half < 2; half++) {
            const slice codewords = four_codewords(apr_iq3_xxs_codebook, block->qs + 8 * j + 4 * half, 0);
            const slice masks = even_sign_masks(word >> 14 * half, word >> (14 * half + 7));
            write_slice(y + 32 * j + 16 * half, with_signs(codewords, masks), odd_multiple(d, word, 28, 4));
        }
    }
}

INLINE void decode_iq3_s(apr_type type, const void *bytes, float *y) {
    const block_iq3_s *block = bytes;
    const float d = read_d(block->d);
    for (int j = 0; j < 8; j++) {
        const float scale = odd_multiple(d, block->scales[j / 2], j % 2 * 4, 4);
        UNROLL for (int half = 0; half < 2; half++) {
            const slice codewords =
                four_codewords(apr_iq3_s_codebook, block->qs + 8 * j + 4 * half, block->qh[j] >> 4 * half);
            const slice masks = sign_masks(block->signs + 4 * j + 2 * half);
            write_slice(y + 32 * j + 16 * half, with_signs(codewords, masks), scale);
        }
    }
}

#if LANES > 1
INLINE code_format code_format_of(apr_type type) {
    const int greatest = type == APR_IQ3_S ? 15 : 62;
    return (code_format){.top = 2 * greatest, .zero = greatest, .group = 32};
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const block_iq3_xxs *xxs = bytes;
    const block_iq3_s *s = bytes;
    if (type == APR_IQ3_S) {
        odd_multiples(nibbles_in_order(read_u32(s->scales)), 8, read_d(s->d), out);
        return;
    }
    const vbytes halves = odd_bytes(read_bytes(&xxs->signs_and_s[0]), read_bytes(&xxs->signs_and_s[4]));
    odd_multiples(odd_bytes(halves, halves) >> 4, 8, read_d(xxs->d) * 0.25f, out);
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const block_iq3_xxs *xxs = bytes;
    const block_iq3_s *s = bytes;
    const uint32_t *codewords[CODES / 4];
    UNROLL for (int i = 0; i < CODES / 4; i++) {
        const int n = 4 * at + i;
        codewords[i] = type == APR_IQ3_S
                           ? &apr_iq3_s_codebook[s->qs[n] | bit_field(s->qh[n / 8], n % 8, 1) << 8]
                           : &apr_iq3_xxs_codebook[xxs->qs[n]];
    }
    const vcodes masks = type == APR_IQ3_S ? code_masks(read_u32(s->signs + at / 2 * 4), at)
                                           : even_code_masks(read_u32(xxs->signs_and_s[at / 2]), at);
    return signed_codes(gather_fours(codewords), masks, code_format_of(type).zero);
}
#endif

/* Encoding */

INLINE codebook_format format_of(apr_type type) {
    return (codebook_format){.group_length = 32,
                             .highest_s = 15,
                             .unit = type == APR_IQ3_S ? 1.0f : 0.25f,
                             .signs = type == APR_IQ3_S ? FREE_SIGNS : EVEN_SIGNS,
                             .per_rms = 0.15f,
                             .per_peak = 0.93f,
                             .scale_step = 1.06f};
}

INLINE void pack_group(apr_type type, packed_blocks *out, size_t j, const stored_group *group) {
    for (size_t half = 0; half < 2; half++) /* qs is in the same place in both types */
        pack_bytes(out, offsetof(block_iq3_s, qs) + 8 * j + 4 * half,
                   low_bytes(group->indices + 4 * half, 4));
    if (type == APR_IQ3_XXS) {
        pack_bytes(out, offsetof(block_iq3_xxs, signs_and_s) + 4 * j, signs_and_s(group));
        return;
    }
    pack_bytes(out, offsetof(block_iq3_s, qh) + j, high_bits(group->indices, 8, 1));
    pack_bytes(out, offsetof(block_iq3_s, signs) + 4 * j, low_bytes(group->signs, 4));
    pack_bytes(out, offsetof(block_iq3_s, scales) + j / 2, group->s << (int)(j % 2 * 4));
}

INLINE void pack_d(apr_type type, packed_blocks *out, vuint d) { pack_bytes(out, 0, d); }

CODEBOOK_DECODER(IQ3_XXS, decode_iq3_xxs)
CODEBOOK_DECODER(IQ3_S, decode_iq3_s)
CODEBOOK_ENCODER(IQ3_XXS)
CODEBOOK_ENCODER(IQ3_S)
INT8_KERNELS(IQ3_XXS)
INT8_KERNELS(IQ3_S)

const apr_kernels KERNELS(IQ3_XXS) = {.decode = decode_IQ3_XXS,
                                      .find_invalid = find_invalid_leading_scale,
                                      .encode = encode_IQ3_XXS,
                                      USES_IMPORTANCE,
                                      .int8 = INT8_OF(IQ3_XXS)};
const apr_kernels KERNELS(IQ3_S) = {.decode = decode_IQ3_S,
                                    .find_invalid = find_invalid_leading_scale,
                                    .encode = encode_IQ3_S,
                                    USES_IMPORTANCE,
                                    .int8 = INT8_OF(IQ3_S)};
