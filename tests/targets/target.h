// What the target programs share.
#ifndef TARGET_H
#define TARGET_H

// Keeps a function whole, as if its callers were in another file.
#ifdef __clang__
#define PROBED __attribute__((noinline, used))
#else
#define PROBED __attribute__((noipa))
#endif

// Keeps a value, and so the call that passes it, from being optimised away.
#define USE(value) __asm__ volatile("" : : "g"(value) : "memory")

#endif
