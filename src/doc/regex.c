/*
 * regex.c
 *	  Regular expressions, by PCRE2 as in MongoDB.
 *
 * All of PCRE2's memory comes from a memory context, so an error may be thrown
 * through it.  That is how a runaway match is cancelled.
 */
#include "postgres.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "miscadmin.h"

#include "doc/filter.h"

#define MOST_BACKTRACKING_KB (256 * 1024)

struct DocRegex
{
	pcre2_code *code;
	pcre2_match_context *context;
	pcre2_match_data *match;
};

static void *
allocate(size_t size, void *context)
{
	return MemoryContextAlloc(context, size);
}

static void
release(void *memory, void *context)
{
	if (memory != NULL)
		pfree(memory);
}

static int
check_for_interrupts(pcre2_callout_block *block, void *unused)
{
	CHECK_FOR_INTERRUPTS();
	return 0;
}

static char *
describe(int error)
{
	PCRE2_UCHAR message[256];

	(void) pcre2_get_error_message(error, message, sizeof(message));
	return pstrdup((char *) message);
}

static uint32
flags_of(DocText options)
{
	static const char letters[] = "imsxu";
	static const uint32 meanings[] = {PCRE2_CASELESS, PCRE2_MULTILINE, PCRE2_DOTALL, PCRE2_EXTENDED, PCRE2_UTF};
	uint32 flags = PCRE2_UTF | PCRE2_AUTO_CALLOUT;

	for (int i = 0; i < options.length; i++)
	{
		const char *letter = memchr(letters, options.data[i], lengthof(meanings));

		if (letter == NULL)
			doc_error(51108, "invalid options \"%s\" for a regular expression", doc_show(options));
		flags |= meanings[letter - letters];
	}
	return flags;
}

DocRegex *
doc_compile_regex(DocText pattern, DocText options)
{
	pcre2_general_context *memory = pcre2_general_context_create(allocate, release, CurrentMemoryContext);
	pcre2_compile_context *context = pcre2_compile_context_create(memory);
	DocRegex *regex = palloc(sizeof(DocRegex));
	uint32 flags;
	size_t offset;
	int error;

	if (memchr(pattern.data, '\0', pattern.length) != NULL || memchr(options.data, '\0', options.length) != NULL)
		doc_error(DOC_BAD_VALUE, "a regular expression cannot contain a NUL character");
	flags = flags_of(options);
	regex->code = pcre2_compile((PCRE2_SPTR) pattern.data, pattern.length, flags, &error, &offset, context);

	/* Callouts take room.  Without them only PCRE2's limit on steps ends a runaway match. */
	if (regex->code == NULL && error == PCRE2_ERROR_PATTERN_TOO_LARGE)
		regex->code = pcre2_compile((PCRE2_SPTR) pattern.data, pattern.length, flags & ~PCRE2_AUTO_CALLOUT, &error,
									&offset, context);
	if (regex->code == NULL)
		doc_error_as(ERRCODE_INVALID_REGULAR_EXPRESSION, 51091, "invalid regular expression: %s", describe(error));

	regex->match = pcre2_match_data_create(1, memory);
	regex->context = pcre2_match_context_create(memory);
	(void) pcre2_set_callout(regex->context, check_for_interrupts, NULL);
	(void) pcre2_set_heap_limit(regex->context, MOST_BACKTRACKING_KB);
	return regex;
}

bool
doc_regex_matches(DocRegex *regex, DocText subject)
{
	int result =
		pcre2_match(regex->code, (PCRE2_SPTR) subject.data, subject.length, 0, 0, regex->match, regex->context);

	if (result < 0 && result != PCRE2_ERROR_NOMATCH)
		doc_error_as(ERRCODE_PROGRAM_LIMIT_EXCEEDED, 51156, "could not match a regular expression: %s",
					 describe(result));
	return result >= 0;
}

/* Text that every match begins with; it may be empty. */
DocText
doc_regex_prefix(DocText pattern, DocText options)
{
	char *prefix = palloc(pattern.length);
	int length = 0;

	if (pattern.length == 0 || pattern.data[0] != '^' || memchr(pattern.data, '|', pattern.length) != NULL ||
		(flags_of(options) & (PCRE2_CASELESS | PCRE2_MULTILINE | PCRE2_EXTENDED)) != 0)
		return DOC_TEXT("");

	for (int at = 1; at < pattern.length; at++)
	{
		if (pattern.data[at] == '\\' && at + 1 < pattern.length && !IS_HIGHBIT_SET(pattern.data[at + 1]) &&
			!isalnum((unsigned char) pattern.data[at + 1]))
			at++;
		else if (strchr("\\^$.[]()?*+{}", pattern.data[at]) != NULL)
		{
			/* A quantifier may take back the last character, even across a comment or \E. */
			if (strchr("^$.[", pattern.data[at]) == NULL)
				while (length > 0 && (prefix[--length] & 0xc0) == 0x80)
					;
			break;
		}
		prefix[length++] = pattern.data[at];
	}
	return (DocText){prefix, length};
}
