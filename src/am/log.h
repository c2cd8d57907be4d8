/*
 * log.h
 *	  The note that accompanies values in the WAL, for logical decoding.
 *
 * A record of a table that is not logically logged has none.  Otherwise it is
 * a TippyNote in the server's byte order, followed, for an update or a delete
 * that has one, by the old row's replica identity as a heap tuple.
 */
#ifndef TIPPY_AM_LOG_H
#define TIPPY_AM_LOG_H

#include "am/internal.h"

#define TIPPY_NOTE_FORMAT 1

typedef struct TippyNote
{
	uint16 format;
	uint16 action;		 /* TippyAction */
	RelFileLocator file; /* of the table; for a large column, of its TOAST relation */
	uint32 handle;		 /* of a large column */
	uint32 size;		 /* of the same */
	TippyVersion old;	 /* for an update or a delete */
} TippyNote;

#endif /* TIPPY_AM_LOG_H */
