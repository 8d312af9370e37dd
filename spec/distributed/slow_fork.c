// Once this is loaded, the child of a fork starts late, as it may on a busy machine.
#include <pthread.h>
#include <unistd.h>

static void dawdle(void) { usleep(300000); }

__attribute__((constructor)) static void delay_children(void) { pthread_atfork(NULL, NULL, dawdle); }
