// A mail sender that sends nothing. It reads the blocklist once, when a mailing opens, so it
// misses anyone who unsubscribes while the mailing runs. That happens in every third mailing,
// unless it is started with --nobody-leaves.
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "target.h"

enum { PEOPLE = 3, PAUSE_MICROSECONDS = 40000 };

struct recipient {
    const char *address;
    bool is_blocked;
};

struct mailing {
    int id;
    int recipients;
    int sent;
    bool skip[PEOPLE];
};

static struct recipient people[PEOPLE] = {
    {"ann@example.com", false}, {"bob@example.com", false}, {"eve@example.com", false}};

PROBED void open_mailing(struct mailing *mailing) {
    for (int person = 0; person < PEOPLE; person++) {
        mailing->skip[person] = people[person].is_blocked;
    }
}

PROBED void block_address(const char *address) {
    for (int person = 0; person < PEOPLE; person++) {
        people[person].is_blocked |= strcmp(people[person].address, address) == 0;
    }
}

PROBED void send_mail(struct mailing *mailing, const struct recipient *to) {
    USE(to);
    mailing->sent++;
    usleep(PAUSE_MICROSECONDS);
}

PROBED void close_mailing(struct mailing *mailing) {
    USE(mailing);
    for (int person = 0; person < PEOPLE; person++) {
        people[person].is_blocked = false;
    }
}

int main(int argc, char **argv) {
    bool anybody_leaves = argc < 2 || strcmp(argv[1], "--nobody-leaves") != 0;
    for (int id = 1;; id++) {
        struct mailing mailing = {.id = id, .recipients = PEOPLE};
        open_mailing(&mailing);
        for (int person = 0; person < PEOPLE; person++) {
            if (!mailing.skip[person]) {
                send_mail(&mailing, &people[person]);
            }
            if (anybody_leaves && id % 3 == 0 && person == 0) {
                block_address("eve@example.com");
            }
        }
        close_mailing(&mailing);
    }
}
