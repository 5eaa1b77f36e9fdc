/* get HEADER KEY...: prints each key's value as libpsrdada reads it. */
#include <stdio.h>

#include <ascii_header.h>

int main(int argc, char **argv)
{
	for (int i = 2; i < argc; i++) {
		char value[256] = "";
		ascii_header_get(argv[1], argv[i], "%255s", value);
		puts(value);
	}
	return 0;
}
