/* Finds the backends that this CPU and its operating system can run, and sends calls to the chosen one. */
#include <stdatomic.h>

#include "backend.h"
#include "crc32.h"

/* The instructions for CRCs and for dot products come and go independently of the vector ISA. */
static struct {
    const apr_backend *backend;
    apr_crc_kernel *crc32;
    bool has_dot_instruction;
} available[3];
static size_t available_count;
static atomic_size_t active;
static atomic_bool allows_dot_instruction = true;

static void offer(const apr_backend *backend, apr_crc_kernel *crc32, bool has_dot_instruction) {
    available[available_count].backend = backend;
    available[available_count].has_dot_instruction = has_dot_instruction;
    available[available_count++].crc32 = crc32;
}

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool system_reports(const char *feature) {
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname(feature, &present, &size, NULL, 0) && present;
}
#endif

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Whether the operating system saves these registers when it switches threads. */
static bool system_saves(unsigned registers) {
    unsigned saved, unused;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
#if defined(__APPLE__)
    if (system_reports("hw.optional.avx512f")) saved |= 0xE0; /* enabled only on first use */
#endif
    return has_all(saved, registers);
}

static void offer_simd(void) {
    enum { YMM = 0x06, ZMM = 0xE6, AVX_VNNI = 1 << 4 };
    unsigned basic, extended, further, last_subleaf, newer = 0, unused;
    if (!__get_cpuid(1, &unused, &unused, &basic, &unused)) return;
    if (!__get_cpuid_count(7, 0, &last_subleaf, &extended, &further, &unused)) return;
    if (last_subleaf) __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
    if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) || !has_all(extended, bit_AVX2)) return;
    if (!system_saves(YMM)) return;

    apr_crc_kernel *narrow_crc = has_all(basic, bit_PCLMUL) ? apr_crc32_pclmul : apr_crc32_tables;
    bool wide_crc = has_all(basic, bit_PCLMUL) && has_all(further, bit_VPCLMULQDQ);
    offer(&apr_avx2, wide_crc ? apr_crc32_vpclmul256 : narrow_crc, has_all(newer, AVX_VNNI));
    if (has_all(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) && system_saves(ZMM))
        offer(&apr_avx512, wide_crc ? apr_crc32_vpclmul512 : narrow_crc, has_all(further, bit_AVX512VNNI));
}

#elif defined(__aarch64__) && defined(__APPLE__)
static void offer_simd(void) {
    offer(&apr_neon, system_reports("hw.optional.armv8_crc32") ? apr_crc32_pmull : apr_crc32_tables,
          system_reports("hw.optional.arm.FEAT_DotProd"));
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static void offer_simd(void) {
    unsigned long features = getauxval(AT_HWCAP);
    apr_crc_kernel *crc32 = features & HWCAP_PMULL ? apr_crc32_pmull : apr_crc32_arm;
    offer(&apr_neon, features & HWCAP_CRC32 ? crc32 : apr_crc32_tables, features & HWCAP_ASIMDDP);
}

#else
static void offer_simd(void) {}
#endif

void apr_init(void) {
    if (available_count) return;
    apr_crc32_init();
    offer(&apr_scalar, apr_crc32_tables, false);
    offer_simd();
    active = available_count - 1;
}

const apr_layout *apr_layout_of(apr_type type) { return &LAYOUTS[type]; }
bool apr_is_writable(apr_type type) { return apr_scalar.types[type]->encode; }
const apr_backend *apr_active_backend(void) { return available[active].backend; }
bool apr_has_dot_instruction(void) { return allows_dot_instruction && available[active].has_dot_instruction; }
bool apr_multiplies_integers(apr_type type) { return apr_active_backend()->types[type]->int8; }
const char *apr_backend_at(size_t index) {
    return index < available_count ? available[index].backend->name : NULL;
}
const char *apr_backend_name(void) { return apr_active_backend()->name; }
void apr_use_backend(size_t index) { active = index; }
void apr_allow_dot_instruction(bool allowed) { allows_dot_instruction = allowed; }

size_t apr_find_invalid(apr_type type, const void *blocks, size_t count) {
    return apr_active_backend()->types[type]->find_invalid(type, blocks, count);
}

uint32_t apr_crc32(uint32_t crc, const void *data, size_t size) {
    return ~available[active].crc32(~crc, data, size);
}

void apr_split_planes(const void *src, void *dst, size_t words, size_t width, bool rotate) {
    apr_active_backend()->split_planes(src, dst, words, width, rotate);
}

void apr_join_planes(const void *src, void *dst, size_t words, size_t width, bool rotate) {
    apr_active_backend()->join_planes(src, dst, words, width, rotate);
}

void apr_transpose(const void *src, size_t src_stride, void *dst, size_t rows, size_t columns,
                   size_t item_size) {
    apr_active_backend()->transpose(src, src_stride, dst, rows, columns, item_size);
}

void apr_add_product(void *dst, const void *left, const void *right, size_t rows, size_t rank, size_t columns,
                     float scale) {
    apr_active_backend()->add_product(dst, left, right, rows, rank, columns, scale);
}
