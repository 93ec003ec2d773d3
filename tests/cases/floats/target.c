#include <stdio.h>

#include "target.h"

struct point {
    double x;
    double y;
};

PROBED double scale(int count, double factor, float offset) { return count * factor + offset; }

PROBED double move(struct point point, long steps) { return point.x + point.y * (double)steps; }

PROBED double many(double a, double b, double c, double d, double e, double f, double g, double h, double i) {
    return a + b + c + d + e + f + g + h + i;
}

PROBED int plain(int count) { return count + 1; }

int main(void) {
    printf("scale 3 1.5 0.25\n1.5 gave %g\n", scale(3, 1.5, 0.25F));
    printf("plain %d\n", plain(6) - 1);
    printf("move 0.5 -2.25 %g\n", (move((struct point){0.5, -2.25}, 4) - 0.5) / -2.25);
    printf("many %g\n", many(1, 2, 3, 4, 5, 6, 7, 8, 9.5) - 36);
}
