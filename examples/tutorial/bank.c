// A bank whose customers come and go for ever. Now and then, it pays out of an account
// that it has just frozen.
#include <stdbool.h>
#include <unistd.h>

enum { ACCOUNTS = 3, PAUSE_MICROSECONDS = 20000 };

struct account {
    const char *owner;
    long balance;
    bool is_frozen;
};

struct account accounts[ACCOUNTS] = {{"ann", 0, false}, {"bob", 0, false}, {"cyd", 0, false}};

void deposit(struct account *to, long cents) { to->balance += cents; }

bool withdraw(struct account *from, long cents) {
    from->balance -= cents;
    return true;
}

void freeze(struct account *account) { account->is_frozen = true; }

void thaw(struct account *account) { account->is_frozen = false; }

int main(void) {
    for (long day = 0;; day++) {
        struct account *account = &accounts[day % ACCOUNTS];
        thaw(account);
        deposit(account, 500);
        bool may_withdraw = !account->is_frozen;
        if (day % 30 == 1) {
            freeze(account);
        }
        if (may_withdraw) {
            withdraw(account, 200);
        }
        usleep(PAUSE_MICROSECONDS);
    }
}
