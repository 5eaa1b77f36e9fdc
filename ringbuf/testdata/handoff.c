/* handoff KEY COUNT: passes COUNT untouched blocks from one process to another
 * with libpsrdada, and prints the nanoseconds that it took. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <ipcbuf.h>

static long long now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

int main(int argc, char **argv)
{
	ipcbuf_t ring = IPCBUF_INIT;
	uint64_t size;
	int status;

	if (argc != 3 || ipcbuf_connect(&ring, strtoul(argv[1], NULL, 16)) < 0)
		return 1;
	if (fork() == 0) {
		if (ipcbuf_lock_read(&ring) < 0)
			return 1;
		while (!ipcbuf_eod(&ring))
			if (!ipcbuf_get_next_read(&ring, &size) || ipcbuf_mark_cleared(&ring) < 0)
				return 1;
		return 0;
	}
	if (ipcbuf_lock_write(&ring) < 0)
		return 1;
	while (ipcbuf_get_read_semaphore_count(&ring) > 0)
		usleep(1000);
	size = ipcbuf_get_bufsz(&ring);
	long long start = now();
	for (long n = atol(argv[2]); n > 0; n--)
		if (!ipcbuf_get_next_write(&ring) || ipcbuf_mark_filled(&ring, size) < 0)
			return 1;
	printf("%lld\n", now() - start);
	if (ipcbuf_enable_eod(&ring) < 0 || ipcbuf_mark_filled(&ring, 0) < 0)
		return 1;
	return wait(&status) < 0 || status != 0;
}
