// Threads hand files to each other through shared slots, so any reordering of their events
// would look like a write to a closed file. Three such writes are planted.
#include <pthread.h>
#include <stddef.h>

#include "target.h"

enum { THREADS = 8, SLOTS = 4, ROUNDS = 5000 };

struct file {
    pthread_mutex_t lock;
    int is_open;
};

static struct file files[SLOTS];

PROBED void open_file(struct file *file) { file->is_open = 1; }

PROBED void write_file(struct file *file, int thread, int round) {
    USE(file);
    USE(thread + round);
}

PROBED void close_file(struct file *file) { file->is_open = 0; }

static void *run(void *number) {
    int thread = *(int *)number;
    for (int round = 0; round < ROUNDS; round++) {
        struct file *file = &files[(thread + round) % SLOTS];
        pthread_mutex_lock(&file->lock);
        if (!file->is_open) {
            open_file(file);
        }
        write_file(file, thread, round);
        int is_planted = thread % 3 == 1 && round == 700 * thread;
        if (round % 3 == 0 || is_planted) {
            close_file(file);
        }
        if (is_planted) {
            write_file(file, thread, round);
        }
        pthread_mutex_unlock(&file->lock);
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    int numbers[THREADS];
    for (int thread = 0; thread < THREADS; thread++) {
        numbers[thread] = thread;
        pthread_create(&threads[thread], NULL, run, &numbers[thread]);
    }
    for (int thread = 0; thread < THREADS; thread++) {
        pthread_join(threads[thread], NULL);
    }
    return 0;
}
