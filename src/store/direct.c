/*
 * direct.c
 *	  Find a key in LevelDB's tables.
 *
 * Each run of tables has a cursor, which keeps the table, the leaf of its index
 * and the block that it used last.  A scan merges the runs, and so moves through
 * each of them in order.
 */
#include <stdlib.h>

#include "store/parts.h"

/* LevelDB stops writes at 12 tables in level 0, and has six more levels. */
#define MAX_RUNS 20

#define READ_AHEAD_MAX ((uint64_t) 128 * 1024)

/* So many reads in a row must lie near each other before the next reads ahead. */
#define STREAK_TO_READ_AHEAD 2

typedef struct Cursor
{
	const TippyTable *tables;
	size_t count;

	/* Each of these three is NULL, or lies within the one before. */
	const TippyTable *table;
	const TippyIndexPart *leaf;
	const TippyIndexLink *link;
	TippyBound after; /* the leaf's keys lie between these two */
	TippyBound last;
	TippyTableBlock block;

	uint64_t window_offset; /* of "window" in the table */
	int streak;

	TippyIndexPart *leaf_memory;
	TippyBytes window;
	TippyBytes contents;
} Cursor;

struct TippyDirect
{
	TippyDirectSource source;
	int nruns;
	int recent; /* the run that had the last key */
	Cursor runs[MAX_RUNS];
	TippyIndexPart *root;
	TippyBytes scratch[TIPPY_PART_SCRATCH];
};

TippyDirect *
tippy_direct_create(const TippyDirectSource *source)
{
	TippyDirect *reader = calloc(1, sizeof(TippyDirect));

	if (reader != NULL)
		reader->source = *source;
	return reader;
}

static void
free_cursors(TippyDirect *reader)
{
	for (int i = 0; i < reader->nruns; i++)
	{
		free(reader->runs[i].leaf_memory);
		free(reader->runs[i].window.data);
		free(reader->runs[i].contents.data);
	}
	reader->nruns = reader->recent = 0;
}

void
tippy_direct_free(TippyDirect *reader)
{
	free_cursors(reader);
	for (int i = 0; i < TIPPY_PART_SCRATCH; i++)
		free(reader->scratch[i].data);
	free(reader->root);
	free(reader);
}

void
tippy_direct_use(TippyDirect *reader, const TippyTable *tables, size_t count)
{
	free_cursors(reader);
	for (size_t i = 0; i < count; i++)
	{
		if (i == 0 || tables[i].run != tables[i - 1].run)
		{
			if (reader->nruns == MAX_RUNS)
				break;
			reader->runs[reader->nruns++] = (Cursor){.tables = &tables[i]};
		}
		reader->runs[reader->nruns - 1].count++;
	}
}

static bool
move_to_table(Cursor *cursor, const TippyEntry *entry)
{
	size_t i = 0;

	for (size_t end = cursor->count; i < end;)
	{
		size_t middle = (i + end) / 2;

		if (tippy_compare_bound(&cursor->tables[middle].last, entry) < 0)
			i = middle + 1;
		else
			end = middle;
	}
	if (i == cursor->count || tippy_compare_bound(&cursor->tables[i].first, entry) > 0)
		return false;
	if (cursor->table != &cursor->tables[i])
	{
		cursor->table = &cursor->tables[i];
		cursor->leaf = NULL;
		cursor->link = NULL;
		cursor->window.size = 0;
	}
	return true;
}

static bool
get_part(TippyDirect *reader, const TippyTable *table, uint32_t number, TippyIndexPart **memory)
{
	if (*memory == NULL)
		*memory = malloc(TIPPY_INDEX_PART_MAX);
	return *memory != NULL && tippy_index_part(&reader->source, table, number, reader->scratch, *memory);
}

static bool
move_to_leaf(TippyDirect *reader, Cursor *cursor, const TippyEntry *entry)
{
	const TippyIndexLink *link;

	if (cursor->leaf != NULL && tippy_compare_bound(&cursor->last, entry) >= 0 &&
		tippy_compare_bound(&cursor->after, entry) < 0)
		return true;
	if (!move_to_table(cursor, entry))
		return false;

	cursor->leaf = NULL;
	cursor->link = NULL;
	if (!get_part(reader, cursor->table, TIPPY_ROOT_PART, &reader->root) ||
		(link = tippy_index_find(reader->root, entry)) == NULL ||
		!get_part(reader, cursor->table, link - reader->root->links + 1, &cursor->leaf_memory))
		return false;
	cursor->leaf = cursor->leaf_memory;
	cursor->after = link > reader->root->links ? tippy_index_bound(reader->root, link - 1) : cursor->table->first;
	cursor->last = tippy_index_bound(reader->root, link);
	return true;
}

static uint64_t
least(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

/* Have the window hold the bytes from "start" to "end".  A scan backward takes its pages' keys in ascending order. */
static bool
move_window(TippyDirect *reader, Cursor *cursor, uint64_t start, uint64_t end)
{
	uint64_t from = cursor->window_offset;
	uint64_t to = from + cursor->window.size;
	uint64_t ahead = least(2 * cursor->window.size, READ_AHEAD_MAX);
	bool forward = end > to && start <= to + cursor->window.size && start >= from;
	bool backward = start < from && from - start <= READ_AHEAD_MAX;

	if (start >= from && end <= to)
		return true;
	cursor->streak = ahead > 0 && (forward || backward) ? (int) least(cursor->streak + 1, STREAK_TO_READ_AHEAD) : 0;
	if (cursor->streak == STREAK_TO_READ_AHEAD && forward)
		end = least(end + ahead, cursor->table->size);
	else if (cursor->streak == STREAK_TO_READ_AHEAD)
	{
		end = least(end + ahead / 2, cursor->table->size);
		start -= least(ahead, start);
	}

	if (!tippy_bytes_resize(&cursor->window, end - start))
		return false;
	cursor->window.size = 0;
	if (!reader->source.read(reader->source.self, cursor->table, start, end - start, cursor->window.data))
		return false;
	cursor->window_offset = start;
	cursor->window.size = end - start;
	return true;
}

static bool
move_to_block(TippyDirect *reader, Cursor *cursor, const TippyIndexLink *link)
{
	cursor->link = NULL;
	if (!move_window(reader, cursor, link->offset, (uint64_t) link->offset + link->size + TIPPY_BLOCK_TRAILER))
		return false;
	if (!tippy_block_unpack(&reader->source, cursor->window.data + (link->offset - cursor->window_offset), link->size,
							&cursor->contents) ||
		!tippy_block_open(&cursor->block, &cursor->contents))
	{
		cursor->window.size = 0;
		return false;
	}
	cursor->link = link;
	return true;
}

static bool
find_in_run(TippyDirect *reader, Cursor *cursor, TippyEntry *entry)
{
	const TippyIndexLink *link;

	if (cursor->link != NULL && tippy_block_next_is(&cursor->block, entry))
		return true;
	if (!move_to_leaf(reader, cursor, entry) || (link = tippy_index_find(cursor->leaf, entry)) == NULL ||
		!tippy_index_may_hold(cursor->leaf, link, entry))
		return false;
	return (link == cursor->link || move_to_block(reader, cursor, link)) && tippy_block_find(&cursor->block, entry);
}

bool
tippy_direct_get(TippyDirect *reader, TippyEntry *entry)
{
	if (reader->nruns > 0 && find_in_run(reader, &reader->runs[reader->recent], entry))
		return true;
	for (int i = 0; i < reader->nruns; i++)
	{
		if (i != reader->recent && find_in_run(reader, &reader->runs[i], entry))
		{
			reader->recent = i;
			return true;
		}
	}
	return false;
}
