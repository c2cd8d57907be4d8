/*
 * progress.h
 *	  How far a long piece of work is, for the view tippy.progress.
 *
 * PostgreSQL's own reports of progress are for a fixed set of commands.
 */
#ifndef TIPPY_PROGRESS_H
#define TIPPY_PROGRESS_H

#define TIPPY_PROGRESS_UNKNOWN (-1)

typedef struct TippyProgress
{
	int pid;
	Oid database;
	Oid relid; /* InvalidOid if the step is not about one table */
	NameData step;
	int64 done;
	int64 total;
} TippyProgress;

extern void tippy_progress_init(void);

/* A step lasts until the next, until it is ended, or until an abort. */
extern void tippy_progress_begin(Oid relid, const char *step, int64 total);
extern void tippy_progress_advance(void);
extern void tippy_progress_end(void);

/* The step of the backend with a number below MaxBackends; false if it has none. */
extern bool tippy_progress_read(int backend, TippyProgress *progress);

#endif /* TIPPY_PROGRESS_H */
