/*
 * bookkeeping.h
 *	  The relations in which tippy keeps what it must remember in a database.
 */
#ifndef TIPPY_BOOKKEEPING_H
#define TIPPY_BOOKKEEPING_H

/* A relation in schema tippy; InvalidOid while the extension is being created or dropped. */
extern Oid tippy_own_relid(const char *name);

#endif /* TIPPY_BOOKKEEPING_H */
