// One round of a radix select, which finds the least of the best keys a byte at a time.
#include "common.glsl"

shared int digit_counts[THREADS], chosen_digit, keys_above;

void clear_digit_counts() {
    barrier();
    digit_counts[THREAD] = 0;
    barrier();
}

// Once the keys have been counted, finds the digit of the `wanted`-th best, and how many keys have a higher
// one. The whole block calls it, with a thread for each digit.
void choose_digit(int wanted) {
    barrier();
    int above = 0;
    for (int digit = THREAD + 1; digit < THREADS; digit++) above += digit_counts[digit];
    if (above < wanted && wanted <= above + digit_counts[THREAD]) {
        chosen_digit = THREAD;
        keys_above = above;
    }
    barrier();
}
