/*
 * spelling.c
 *	  How names, tokens and numbers are written in the records.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "utils/builtins.h"

#include "cluster/records.h"
#include "common/identity.h"

#define HEX_DIGITS 16

char *
tippy_escape(const char *text)
{
	StringInfoData escaped;

	initStringInfo(&escaped);
	for (; *text != '\0'; text++)
		appendStringInfo(&escaped, strchr(TIPPY_NAME_CHARACTERS, *text) ? "%c" : "%%%02X", (unsigned char) *text);
	return escaped.data;
}

char *
tippy_records_prefix(const char *cluster, const char *dbname)
{
	return psprintf("/%s/%s/", cluster, tippy_escape(dbname));
}

char *
tippy_sequences_prefix(const char *prefix)
{
	return psprintf("%.*s:sequences/", (int) strlen(prefix) - 1, prefix);
}

char *
tippy_new_token(void)
{
	char random[TIPPY_TOKEN_LEN / 2];
	char *token = palloc0(TIPPY_TOKEN_LEN);

	if (!pg_strong_random(random, sizeof(random)))
		ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR), errmsg("could not generate a random token")));
	hex_encode(random, sizeof(random), token);
	return token;
}

char *
tippy_hex(uint64 number)
{
	return psprintf("%016llx", (unsigned long long) number);
}

bool
tippy_parse_hex(const char *text, char terminator, uint64 *number)
{
	*number = strtoull(text, NULL, 16);
	return strspn(text, "0123456789abcdef") == HEX_DIGITS && text[HEX_DIGITS] == terminator;
}
