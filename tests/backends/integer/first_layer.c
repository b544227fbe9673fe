/* Works out the demo model's first layer from the header alone, and prints its codes. */
#include <stdio.h>

#define NET_TEST_VECTORS
#include "net.h"

#define IN(part) net_l00_image_##part
#define CONV(part) net_l01_stem_stem_0_conv_##part

static int code_at(const uint8_t *image, int channel, int row, int column) {
    int64_t sum = CONV(bias)[channel];
    for (int i = 0; i < CONV(kernel)[0]; i++)
        for (int j = 0; j < CONV(kernel)[1]; j++) {
            int y = row * CONV(strides)[0] + i - CONV(pads)[0];
            int x = column * CONV(strides)[1] + j - CONV(pads)[1];
            if (y < 0 || y >= IN(shape)[2] || x < 0 || x >= IN(shape)[3]) continue;
            sum += (image[y * IN(shape)[3] + x] - CONV(input_zero_points)[0]) *
                   CONV(weights)[(channel * CONV(kernel)[0] + i) * CONV(kernel)[1] + j];
        }
    sum = net_rounding_shift(sum * CONV(multipliers)[channel], CONV(shifts)[channel]);
    sum += CONV(output_zero_point)[0];
    return (int)(sum < CONV(clamp)[0] ? CONV(clamp)[0] : sum > CONV(clamp)[1] ? CONV(clamp)[1] : sum);
}

int main(void) {
    const uint8_t *expected = CONV(expected);
    int wrong = net_rounding_shift(-5, 1) != -2 || net_rounding_shift(-7, 1) != -4;
    for (int sample = 0; sample < NET_SAMPLES; sample++)
        for (int channel = 0; channel < CONV(shape)[1]; channel++)
            for (int row = 0; row < CONV(shape)[2]; row++)
                for (int column = 0; column < CONV(shape)[3]; column++) {
                    int code = code_at(IN(expected) + sample * NET_L00_IMAGE_SIZE, channel, row, column);
                    wrong |= code != *expected++;
                    printf("%d\n", code);
                }
    return wrong;
}
