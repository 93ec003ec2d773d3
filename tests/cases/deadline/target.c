#include <unistd.h>

#include "target.h"

PROBED void request(int id) { USE(id); }

PROBED void respond(int id) { USE(id); }

int main(void) {
    request(1);
    usleep(100000);
    respond(1);
    request(2);
    usleep(100000);
    return 0;
}
