#include <stdio.h>

#include "target.h"

struct item {
    int id;
};

PROBED void visit(const struct item *item) {
    if (item) {
        printf("%d\n", item->id);
    }
}

int main(void) {
    visit(&(struct item){1});
    visit(NULL);
    visit(&(struct item){2});
    return 0;
}
