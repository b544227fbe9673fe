/* Works out a Thresholds layer after a Gemm from the header alone, and prints its codes. */
#include <stdio.h>

#define NET_TEST_VECTORS
#include "net.h"

#define LAYER(part) net_l2_hardswish_0_##part
#define COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))

static int code_of(int32_t sum, int channel) {
    const int rows = COUNT(LAYER(codes)) - COUNT(LAYER(thresholds));
    const int width = COUNT(LAYER(thresholds)) / rows;
    const int row = LAYER(rows)[channel % COUNT(LAYER(rows))];
    int passed = 0, end = width;
    while (passed < end) {
        int middle = (passed + end) / 2;
        if (LAYER(thresholds)[row * width + middle] <= sum) passed = middle + 1;
        else end = middle;
    }
    return LAYER(codes)[row * (width + 1) + passed];
}

int main(void) {
    for (int i = 0; i < COUNT(net_l1_gemm_0_expected); i++)
        printf("%d\n", code_of(net_l1_gemm_0_expected[i], i % LAYER(shape)[1]));
    return 0;
}
