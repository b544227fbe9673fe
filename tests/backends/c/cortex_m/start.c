/* Runs an export on one of QEMU's MPS2 boards, with no C library. It prints three numbers in hex:
 * the output values that are wrong, the instructions of one run, and that run's bytes of stack.
 */
#include "model_run.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TIMER_CONTROL REGISTER(0x40000000)
#define TIMER_VALUE REGISTER(0x40000004)
#define TIMER_RELOAD REGISTER(0x40000008)
#define CONFIGURATION REGISTER(0xE000ED14)
#define INSTRUCTIONS_PER_TICK 40 /* at 25 MHz, and 1 ns each with `-icount shift=0` */
#define STACK_WORDS 2048
#define UNTOUCHED 0x5AFEC0DEu

enum { WRITE_CHARACTER = 0x03, EXIT = 0x18, FINISHED = 0x20026, CRASHED = 0x20023 };

extern uint32_t stack_end[];
long model_test(void);

static void semihost(uint32_t operation, uintptr_t argument) {
    register uint32_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(uint32_t number) {
    for (int shift = 28; shift >= 0; shift -= 4)
        semihost(WRITE_CHARACTER, (uintptr_t)&"0123456789abcdef"[number >> shift & 15]);
    semihost(WRITE_CHARACTER, (uintptr_t) "\n");
}

static void start(void) {
    static uint32_t input[MODEL_INPUT_BYTES / 4 + 1], output[MODEL_OUTPUT_BYTES / 4 + 1];
    static uint8_t arena[MODEL_ARENA_BYTES];
    volatile uint32_t *stack;
    uint32_t ticks, depth;
#ifndef __ARM_FEATURE_UNALIGNED
    CONFIGURATION |= 8; /* fault on an unaligned access, as a Cortex-M0 does */
#endif
    print((uint32_t)model_test());

    __asm__ volatile("mov %0, sp" : "=r"(stack));
    for (depth = 1; depth <= STACK_WORDS; depth++) *(stack - depth) = UNTOUCHED;
    TIMER_RELOAD = TIMER_VALUE = UINT32_MAX;
    TIMER_CONTROL = 1;
    model_run((const void *)input, (void *)output, arena);
    ticks = UINT32_MAX - TIMER_VALUE;
    for (depth = STACK_WORDS; *(stack - depth) == UNTOUCHED;) depth--;
    print(ticks * INSTRUCTIONS_PER_TICK);
    print(4 * depth);
    semihost(EXIT, FINISHED);
}

static void fault(void) { semihost(EXIT, CRASHED); }

static const struct {
    uint32_t *stack;
    void (*handlers[3])(void); /* reset, NMI and HardFault */
} vectors __attribute__((section(".vectors"), used)) = {stack_end, {start, fault, fault}};
