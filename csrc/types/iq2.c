/* IQ2_XXS, IQ2_XS and IQ2_S: eight elements share an index of 8, 9 or 10 bits into a codebook of magnitudes.
 * A group, of 32 in IQ2_XXS and 16 in the others, has a four-bit scale s.
 *
 *     value = d / 8 * (2 * s + 1) * sign * codeword's element
 *
 * IQ2_S stores every sign. The others store seven of each eight, and the last makes the negative ones even.
 */
#include "../kernels/codebook_decode.h"
#include "../kernels/codebook_encode.h"

typedef struct {
    uint8_t d[2];
    struct {
        uint8_t indices[4], signs_and_s[4];
    } groups[8];
} block_iq2_xxs;
CHECK_LAYOUT(IQ2_XXS, block_iq2_xxs);

typedef struct {
    uint8_t d[2];
    uint8_t qs[16][4]; /* for each group, twice: an index, and then seven signs */
    uint8_t scales[8]; /* a nibble for each group */
} block_iq2_xs;
CHECK_LAYOUT(IQ2_XS, block_iq2_xs);

typedef struct {
    uint8_t d[2];
    uint8_t qs[32]; /* the low bytes of the indices */
    uint8_t signs[32];
    uint8_t qh[8]; /* two high bits for each index */
    uint8_t scales[8];
} block_iq2_s;
CHECK_LAYOUT(IQ2_S, block_iq2_s);

/* Decoding */

INLINE void decode_iq2_xxs(apr_type type, const void *bytes, float *y) {
    const block_iq2_xxs *block = bytes;
    const float d = read_d(block->d) * 0.125f;
    for (int j = 0; j < 8; j++) {
        const uint32_t word = read_u32(block->groups[j].signs_and_s);
        UNROLL for (int half = 0; half < 2; half++) {
            const uint8_t *indices = block->groups[j].indices + 2 * half;
            const slice codewords = {apr_iq2_xxs_codebook[indices[0]], apr_iq2_xxs_codebook[indices[1]]};
            const slice masks = even_sign_masks(word >> 14 * half, word >> (14 * half + 7));
            write_slice(y + 32 * j + 16 * half, with_signs(codewords, masks), odd_multiple(d, word, 28, 4));
        }
    }
}

INLINE void decode_iq2_xs(apr_type type, const void *bytes, float *y) {
    const block_iq2_xs *block = bytes;
    const float d = read_d(block->d) * 0.125f;
    for (int pair = 0; pair < 8; pair++) UNROLL
        for (int half = 0; half < 2; half++) {
            const int j = 2 * pair + half;
            const uint32_t word = read_u32(block->qs[j]);
            const slice codewords = {apr_iq2_xs_codebook[word & 511], apr_iq2_xs_codebook[word >> 16 & 511]};
            write_slice(y + 16 * j, with_signs(codewords, even_sign_masks(word >> 9, word >> 25)),
                        odd_multiple(d, block->scales[pair], 4 * half, 4));
        }
}

INLINE void decode_iq2_s(apr_type type, const void *bytes, float *y) {
    const block_iq2_s *block = bytes;
    const float d = read_d(block->d) * 0.125f;
    for (int pair = 0; pair < 8; pair++) UNROLL
        for (int half = 0; half < 2; half++) {
            const int j = 2 * pair + half, high = block->qh[pair] >> 4 * half;
            const slice codewords = {apr_iq2_s_codebook[block->qs[2 * j] | bit_field(high, 0, 2) << 8],
                                     apr_iq2_s_codebook[block->qs[2 * j + 1] | bit_field(high, 2, 2) << 8]};
            write_slice(y + 16 * j, with_signs(codewords, sign_masks(block->signs + 2 * j)),
                        odd_multiple(d, block->scales[pair], 4 * half, 4));
        }
}

#if LANES > 1
INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 86, .zero = 43, .group = type == APR_IQ2_XXS ? 32 : 16};
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const uint8_t *block = bytes;
    const float d = read_d(block) * 0.125f;
    if (type == APR_IQ2_XXS) { /* every eighth byte */
        const vbytes fourths = odd_bytes(odd_bytes(read_bytes(block + 2), read_bytes(block + 18)),
                                         odd_bytes(read_bytes(block + 34), read_bytes(block + 50)));
        odd_multiples(odd_bytes(fourths, fourths) >> 4, 8, d, out);
    } else {
        odd_multiples(nibbles_in_order(read_u64(block + LAYOUTS[type].block_bytes - 8)), 16, d, out);
    }
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const block_iq2_xxs *xxs = bytes;
    const block_iq2_xs *xs = bytes;
    const block_iq2_s *s = bytes;
    const uint64_t *codewords[CODES / 8], *masks[CODES / 8];
    UNROLL for (int i = 0; i < CODES / 8; i++) {
        const int n = 2 * at + i;
        if (type == APR_IQ2_XXS) {
            codewords[i] = &apr_iq2_xxs_codebook[xxs->groups[n / 4].indices[n % 4]];
        } else if (type == APR_IQ2_XS) {
            const uint16_t word = read_u16(&xs->qs[n / 2][n % 2 * 2]);
            codewords[i] = &apr_iq2_xs_codebook[word & 511];
            masks[i] = &apr_even_sign_masks[word >> 9];
        } else {
            codewords[i] = &apr_iq2_s_codebook[s->qs[n] | bit_field(s->qh[n / 4], n % 4 * 2, 2) << 8];
        }
    }
    return signed_codes(gather_eights(codewords),
                        type == APR_IQ2_XXS  ? even_code_masks(read_u32(xxs->groups[at / 2].signs_and_s), at)
                        : type == APR_IQ2_XS ? gather_eights(masks)
                                             : code_masks(read_u32(s->signs + at / 2 * 4), at),
                        43);
}
#endif

/* Encoding */

INLINE codebook_format format_of(apr_type type) {
    return (codebook_format){.group_length = type == APR_IQ2_XXS ? 32 : 16,
                             .highest_s = 15,
                             .unit = 0.125f,
                             .signs = type == APR_IQ2_S ? FREE_SIGNS : EVEN_SIGNS,
                             .per_rms = 0.5f,
                             .per_peak = 0.62f,
                             .scale_step = 1.1f};
}

INLINE void pack_group(apr_type type, packed_blocks *out, size_t j, const stored_group *group) {
    const int nibble = (int)(j % 2 * 4);
    if (type == APR_IQ2_XXS) {
        pack_bytes(out, offsetof(block_iq2_xxs, groups) + 8 * j, low_bytes(group->indices, 4));
        pack_bytes(out, offsetof(block_iq2_xxs, groups) + 8 * j + 4, signs_and_s(group));
    } else if (type == APR_IQ2_XS) {
        for (size_t i = 0; i < 2; i++)
            pack_bytes(out, offsetof(block_iq2_xs, qs) + 4 * j + 2 * i,
                       group->indices[i] | (group->signs[i] & 127) << 9);
        pack_bytes(out, offsetof(block_iq2_xs, scales) + j / 2, group->s << nibble);
    } else {
        pack_bytes(out, offsetof(block_iq2_s, qs) + 2 * j, low_bytes(group->indices, 2));
        pack_bytes(out, offsetof(block_iq2_s, signs) + 2 * j, low_bytes(group->signs, 2));
        pack_bytes(out, offsetof(block_iq2_s, qh) + j / 2, high_bits(group->indices, 2, 2) << nibble);
        pack_bytes(out, offsetof(block_iq2_s, scales) + j / 2, group->s << nibble);
    }
}

INLINE void pack_d(apr_type type, packed_blocks *out, vuint d) { pack_bytes(out, 0, d); }

CODEBOOK_DECODER(IQ2_XXS, decode_iq2_xxs)
CODEBOOK_DECODER(IQ2_XS, decode_iq2_xs)
CODEBOOK_DECODER(IQ2_S, decode_iq2_s)
CODEBOOK_ENCODER(IQ2_XXS)
CODEBOOK_ENCODER(IQ2_XS)
CODEBOOK_ENCODER(IQ2_S)
INT8_KERNELS(IQ2_XXS)
INT8_KERNELS(IQ2_XS)
INT8_KERNELS(IQ2_S)

const apr_kernels KERNELS(IQ2_XXS) = {.decode = decode_IQ2_XXS,
                                      .find_invalid = find_invalid_leading_scale,
                                      .encode = encode_IQ2_XXS,
                                      USES_IMPORTANCE,
                                      .int8 = INT8_OF(IQ2_XXS)};
const apr_kernels KERNELS(IQ2_XS) = {.decode = decode_IQ2_XS,
                                     .find_invalid = find_invalid_leading_scale,
                                     .encode = encode_IQ2_XS,
                                     USES_IMPORTANCE,
                                     .int8 = INT8_OF(IQ2_XS)};
const apr_kernels KERNELS(IQ2_S) = {.decode = decode_IQ2_S,
                                    .find_invalid = find_invalid_leading_scale,
                                    .encode = encode_IQ2_S,
                                    USES_IMPORTANCE,
                                    .int8 = INT8_OF(IQ2_S)};
