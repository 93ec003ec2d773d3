#include <stdio.h>

#include "target.h"

struct owner {
    char name[4];
    double share;
};
typedef struct owner owner_t;
struct account {
    int level : 3;
    unsigned flags : 9;
    union {
        int number;
        unsigned char bytes[4];
    };
    owner_t *owners[2];
    struct account *parent;
};

long limit = 500;
int audits = -1;

PROBED void audit(struct account *account, void *context, int position) {
    static volatile int audits = 70;
    printf("audit %d\n", audits++);
    const owner_t *owner = account->owners[position];
    printf("%d %u %d %.4s %g %d %ld\n", account->level, account->flags, account->bytes[1], owner->name,
           owner->share, ((struct account *)context)->number, limit);
    printf("parent %d\n", account->parent->number);
}

int main(void) {
    owner_t ann = {"ann", 0.25};
    owner_t full = {{'f', 'u', 'l', 'l'}, 0.75};
    struct account parent = {.number = 9};
    struct account account = {-3, 300, {0x0200}, {&ann, &full}, &parent};
    audit(&account, &parent, 0);
    limit++;
    audit(&account, &account, 1);
    return 0;
}
