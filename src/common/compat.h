/*
 * compat.h
 *	  Differences between the major versions of PostgreSQL.
 */
#ifndef TIPPY_COMPAT_H
#define TIPPY_COMPAT_H

#if PG_VERSION_NUM < 150000
#error "tippy needs PostgreSQL 15 or later"
#endif

#endif /* TIPPY_COMPAT_H */
