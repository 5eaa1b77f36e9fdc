/* bench BATCH ROUNDS: prints each round's nanoseconds per message. */
#include "bench.h"

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	int batch = atoi(argv[1]);

	set_up(batch);
	for (int rounds = atoi(argv[2]); rounds > 0; rounds--) {
		prepare_round();
		double start = now();

		for (int i = 0; i < ROUND_SIZE; i += batch) {
			CHECK(!post_batch());
			CHECK(poll_batch(batch) == batch);
		}
		printf("%.2f\n", (now() - start) / ROUND_SIZE);
		check_round(batch);
	}
	return 0;
}
