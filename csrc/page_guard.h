/* Surviving the truncation of a mapped file.
 *
 * Reading a page past a file's new end raises SIGBUS. While a range is guarded, such a page is replaced by
 * zeros and a flag is set, so the read goes on and the caller reports the error. Other faults are passed on.
 */
#ifndef APR_PAGE_GUARD_H
#define APR_PAGE_GUARD_H

#include <stddef.h>
#include <stdint.h>

typedef struct apr_page_guard {
    uintptr_t start;
    size_t size;
    volatile unsigned char *faulted;
    struct apr_page_guard *previous, *next;
} apr_page_guard;

/* The signal handler is installed only while some range is guarded. */
void apr_guard_pages(apr_page_guard *guard);
void apr_unguard_pages(apr_page_guard *guard);

#endif
