/*
 * set.c
 *	  Sets of values, as sorted arrays.  Values that compare as equal are one member.
 */
#include "postgres.h"

#include "lib/qunique.h"
#include "miscadmin.h"

#include "doc/value.h"

static int
compare_members(const void *a, const void *b)
{
	CHECK_FOR_INTERRUPTS();
	return doc_compare(a, b);
}

DocSet
doc_set_of(DocValue array)
{
	DocSet set = {.room = doc_count(array) + 1};

	set.members = palloc(set.room * sizeof(DocTyped));
	for (DocIterator it = doc_iterate(array); doc_next(&it);)
		set.members[it.index] = doc_decode(it.value);
	qsort(set.members, doc_count(array), sizeof(DocTyped), compare_members);
	set.count = (int) qunique(set.members, doc_count(array), sizeof(DocTyped), compare_members);
	return set;
}

/* Is it a member?  *index is where it is, or would be. */
static bool
find_member(const DocSet *set, const DocTyped *typed, int *index)
{
	int high = set->count;

	for (*index = 0; *index < high;)
	{
		int middle = *index + (high - *index) / 2;
		int order = doc_compare(typed, &set->members[middle]);

		if (order == 0)
		{
			*index = middle;
			return true;
		}
		if (order < 0)
			high = middle;
		else
			*index = middle + 1;
	}
	return false;
}

int
doc_set_find(const DocSet *set, const DocTyped *typed)
{
	int index;

	return find_member(set, typed, &index) ? index : -1;
}

void
doc_set_add(DocSet *set, const DocTyped *typed)
{
	int index;

	if (find_member(set, typed, &index))
		return;
	if (set->count == set->room)
	{
		set->room *= 2;
		set->members = repalloc(set->members, set->room * sizeof(DocTyped));
	}
	memmove(&set->members[index + 1], &set->members[index], (set->count++ - index) * sizeof(DocTyped));
	set->members[index] = *typed;
}
