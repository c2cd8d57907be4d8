/*
 * ddl.h
 *	  Schema changes in a cluster, and the schema of a joining node.
 *
 * docs/schema.md describes the protocol and why it is safe.
 */
#ifndef TIPPY_DDL_H
#define TIPPY_DDL_H

extern void tippy_ddl_init(void);

#endif /* TIPPY_DDL_H */
