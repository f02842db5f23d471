/* The ways to compute zlib's CRC32. */
#ifndef APR_CRC32_H
#define APR_CRC32_H

#include "blocks.h"

/* Takes and returns the CRC's register, which is the checksum inverted. */
typedef uint32_t apr_crc_kernel(uint32_t state, const uint8_t *data, size_t size);

apr_crc_kernel apr_crc32_tables;
apr_crc_kernel apr_crc32_pclmul, apr_crc32_vpclmul256, apr_crc32_vpclmul512;
apr_crc_kernel apr_crc32_arm, apr_crc32_pmull;

/* [n]: what to multiply the low and the high half of 16 bytes by, to move them 2^n bytes on. */
extern uint64_t apr_crc32_folds[10][2];

void apr_crc32_init(void);

#endif
