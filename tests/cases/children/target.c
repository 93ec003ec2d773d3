#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target.h"

static int resource;
static char *program;

PROBED void claim(int *object, const char *who) {
    USE(object);
    puts(who);
    fflush(stdout);
}

static void *outlive_main(void *main_thread) {
    pthread_join(*(pthread_t *)main_thread, NULL);
    if (fork() == 0) {
        claim(&resource, "child of a thread");
        execl(program, program, "again", "again", NULL);
    }
    wait(NULL);
    int other = 0;
    claim(&other, "last thread");
    return NULL;
}

int main(int argc, char **argv) {
    program = argv[0];
    claim(&resource, argc > 2 ? "after exec" : "parent");
    if (argc > 2) {
        return 0;
    }
    if (fork() == 0) {
        claim(&resource, "child");
        if (fork() == 0) {
            claim(&resource, "grandchild");
        }
        wait(NULL);
        exit(0);
    }
    wait(NULL);
    static pthread_t main_thread;
    main_thread = pthread_self();
    pthread_t thread;
    pthread_create(&thread, NULL, outlive_main, &main_thread);
    pthread_exit(NULL);
}
