/*
 * ddl.h
 *	  Schema changes in a cluster, and the schema of a joining node.
 *
 * docs/schema.md describes the protocol and why it is safe.
 */
#ifndef TIPPY_DDL_H
#define TIPPY_DDL_H

extern void tippy_ddl_init(void);

/*
 * For a node that is no longer a primary: hold off schema changes, bring the
 * schema up to date, and call "admit".  If the schema here is outdated or
 * distrusted, this calls "before_rebuild" and then makes all shared tables anew,
 * empty.  This and both callbacks run outside a transaction.  Raises on any obstacle.
 */
extern void tippy_ddl_rejoin(bool distrust, void (*before_rebuild)(void), void (*admit)(void));

#endif /* TIPPY_DDL_H */
