/*
 * update.h
 *	  Updates, compiled to lists of changes.
 */
#ifndef TIPPY_DOC_UPDATE_H
#define TIPPY_DOC_UPDATE_H

#include "doc/filter.h"

#pragma GCC visibility push(hidden)

typedef struct DocChange DocChange;

/* What an operator does when its field is not there. */
typedef enum DocAbsence
{
	DOC_CREATES,
	DOC_CREATES_ON_INSERT, /* and leaves other documents alone */
	DOC_CHECKS_PATH,	   /* nothing, but it is an error if the field could not be there */
	DOC_IGNORES
} DocAbsence;

typedef struct DocModifier
{
	const char *name;
	DocAbsence absence;
	int variant; /* for operators that share their functions */

	/* Checks the operand, and may leave something in "prepared". */
	void (*prepare)(DocChange *change);

	/* The field's next value.  Either may be missing. */
	DocValue (*apply)(const DocChange *change, DocValue current);
} DocModifier;

struct DocChange
{
	const DocModifier *modifier; /* NULL for the two ends of a $rename */
	const DocPath *path;
	const DocPath *source; /* for the end that it goes to */
	DocValue operand;
	void *prepared;
};

typedef struct DocUpdate DocUpdate;

/* modifier.c */
extern const DocModifier *doc_find_modifier(DocText name);

/* update.c.  The filter, for "$", and the array filters may be missing.  The result points into all three. */
extern DocUpdate *doc_compile_update(DocValue update, DocValue filter, DocValue array_filters);
extern DocValue doc_update(const DocUpdate *update, DocValue document);
extern DocValue doc_replace(DocValue document, DocValue replacement);

/* It stops at the first change, so it may miss an error that the update would meet later. */
extern bool doc_changes(const DocUpdate *update, DocValue document);

/* What an upsert inserts.  Its _id is the fallback's if it gets no other. */
extern DocValue doc_upsert(const DocUpdate *update, const DocFilter *filter, DocValue fallback);
extern DocValue doc_upsert_replacement(DocValue replacement, const DocFilter *filter, DocValue fallback);
extern void doc_check_id(DocValue id);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_UPDATE_H */
