#include <cstdio>
#include <stdexcept>

#include "target.h"

extern "C" PROBED int checked(int value) {
    if (value % 2 == 1) {
        throw std::runtime_error("odd");
    }
    return value / 2;
}

int main() {
    for (int value = 0; value < 6; value++) {
        try {
            std::printf("%d %d\n", value, checked(value));
        } catch (const std::runtime_error &) {
            continue;
        }
    }
}
