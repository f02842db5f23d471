#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "page_guard.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <unistd.h>

/* A spin lock is safe in the handler, because no thread reads a mapped file while it holds it. */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static apr_page_guard guards = {.previous = &guards, .next = &guards};
static struct sigaction earlier_action;
static uintptr_t page_size;

static void lock(void) {
    while (atomic_flag_test_and_set(&busy)) continue;
}

static void unlock(void) { atomic_flag_clear(&busy); }

static bool replace_by_zeros(uintptr_t address) {
    bool guarded = false;
    lock();
    for (apr_page_guard *guard = guards.next; guard != &guards; guard = guard->next) {
        if (address / page_size >= guard->start / page_size &&
            address / page_size <= (guard->start + guard->size - 1) / page_size) {
            *guard->faulted = 1;
            guarded = true;
        }
    }
    unlock();
    void *page = (void *)(address - address % page_size);
    return guarded && mmap(page, page_size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) == page;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    if (replace_by_zeros((uintptr_t)info->si_addr)) {
        errno = saved_errno;
    } else if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

void apr_guard_pages(apr_page_guard *guard) {
    lock();
    if (guards.next == &guards) {
        struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, found;
        page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
        sigemptyset(&action.sa_mask);
        sigaction(SIGBUS, &action, &found);
        if (found.sa_sigaction != on_bus_error) earlier_action = found;
    }
    guard->previous = &guards;
    guard->next = guards.next;
    guards.next = guard->next->previous = guard;
    unlock();
}

void apr_unguard_pages(apr_page_guard *guard) {
    lock();
    guard->previous->next = guard->next;
    guard->next->previous = guard->previous;
    if (guards.next == &guards) {
        struct sigaction found;
        sigaction(SIGBUS, NULL, &found);
        if (found.sa_sigaction == on_bus_error) sigaction(SIGBUS, &earlier_action, NULL);
    }
    unlock();
}
