#include "backend.h"

const apr_layout *apr_layout_of(apr_type type) { return &LAYOUTS[type]; }
void apr_init(void) { apr_crc32_init(); }
const apr_backend *apr_active_backend(void) { return &apr_scalar; }
const char *apr_backend_at(size_t index) { return index ? NULL : "scalar"; }
const char *apr_backend_name(void) { return "scalar"; }
void apr_use_backend(size_t index) { (void)index; }
uint32_t apr_crc32(uint32_t crc, const void *data, size_t size) { return ~apr_crc32_tables(~crc, data, size); }
static bool no_search(const apr_run *run) { (void)run; return false; }
const apr_backend apr_scalar = {"scalar", apr_scalar_quantize, no_search, apr_scalar_decode};
