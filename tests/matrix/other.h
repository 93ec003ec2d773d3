// What a second source file offers.
#ifndef OTHER_H
#define OTHER_H

struct hidden;

struct hidden *make_hidden(void);
int secret_of(const struct hidden *hidden);
void call_the_other_twin(long value);

#endif
