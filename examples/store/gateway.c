// A payment gateway that accepts everything. It prints its local port, and then takes one line
// "CARD CUSTOMER" from each connection.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

long total;

__attribute__((noinline)) void authorise(const char *customer, long card) {
    total += (long)strlen(customer) + card % 2;
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, length) != 0 || listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &length) != 0) {
        return 2;
    }
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    for (FILE *store; (store = fdopen(accept(listener, NULL, NULL), "r")) != NULL; fclose(store)) {
        char line[128];
        char *customer = NULL;
        if (fgets(line, sizeof line, store)) {
            line[strcspn(line, "\n")] = 0;
            long card = strtol(line, &customer, 10);
            authorise(customer + strspn(customer, " "), card);
        }
    }
    return 2;
}
