/*
 * path.h
 *	  Dotted paths, and the values that they lead to.
 */
#ifndef TIPPY_DOC_PATH_H
#define TIPPY_DOC_PATH_H

#include "doc/value.h"

#pragma GCC visibility push(hidden)

typedef struct DocPart
{
	DocText name; /* as stored */
	int index;	  /* the array position that it spells, or -1 */
} DocPart;

typedef struct DocPath
{
	DocText text;
	int count;
	DocPart parts[FLEXIBLE_ARRAY_MEMBER];
} DocPath;

typedef struct DocWalk DocWalk;

/* Returns true to stop.  "Expanded" marks an array whose elements have just been visited. */
typedef bool (*DocVisitor)(DocWalk *walk, DocValue value, bool expanded);

struct DocWalk
{
	const DocPath *path;
	bool whole_arrays; /* leave an array at the path's end unexpanded */
	DocVisitor visit;
	void *arg;
	int position; /* when stopped in an array that was searched: where, in the outermost such; else as it was */
};

extern DocPath *doc_path(DocText text);
extern DocPath *doc_copy_path(const DocPath *path);
extern bool doc_path_has_empty_part(const DocPath *path);
extern DocPart doc_index_part(int index);
extern bool doc_path_starts_with(const DocPath *path, const DocPath *prefix);
extern int doc_compare_paths(const DocPath *a, const DocPath *b);

/* An object's field, or an array's element. */
extern DocValue doc_child(DocValue container, const DocPart *part);

/* Follow a path that names the positions in any arrays. */
extern DocValue doc_follow(DocValue value, const DocPath *path);

/* An array of the values that sorting and distinct look at, missing ones included. */
extern DocValue doc_reach(DocValue document, const DocPath *path);

/* Visit what a filter on the path looks at; true if the visitor stopped. */
extern bool doc_walk(DocWalk *walk, DocValue document);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_PATH_H */
