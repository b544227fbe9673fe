/* QEMU's MPS2 boards. QEMU loads each section where it runs, and RAM starts as zeros. */
MEMORY {
    flash (rx) : ORIGIN = 0, LENGTH = 4M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
SECTIONS {
    .flash : { KEEP(*(.vectors)) *(.text* .rodata*) } > flash
    .ram : { *(.data* .bss* COMMON) } > ram
    /DISCARD/ : { *(.ARM.exidx*) }
}
stack_end = ORIGIN(ram) + LENGTH(ram);
